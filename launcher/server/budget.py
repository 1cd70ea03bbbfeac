"""How much memory the models of one server may take together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import psutil

from launcher.config import Settings
from launcher.hardware.machine import Device, Machine
from launcher.planning.fit import limit, shares
from launcher.planning.fit.shares import HOST, Amounts
from launcher.planning.plan import Plan


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._max_memory = settings.max_memory
        self._keeps_margins = settings.on_demand  # Models that were planned together have left them already.
        self._capacity: Amounts = Counter()  # what would be free without our models
        self._margins: Amounts = Counter()

    @property
    def is_known(self) -> bool:
        return bool(self._capacity)

    def note_machine(self, machine: Machine, claimed: Amounts) -> None:
        """Take in a reading of the free memory, from a time when our models could hold up to `claimed`.

        They hold anything from nothing to all of that, so the capacity changes only if neither explains
        the reading. Then another program has taken or freed memory, or an engine exceeds its plan.
        """
        for pool, device in shares.pools(machine).items():
            free = device.memory_unused
            self._capacity[pool] = max(free, min(self._capacity[pool], free + claimed[pool]))
        self._margins = shares.margins_in(machine)

    def for_plans(self, plans: Sequence[Plan]) -> Amounts:
        """The most that these may take of each pool."""
        room = self._capacity - self._margins if self._keeps_margins else self._capacity
        return self._within_limit(room, plans)

    def beside(self, pinned: Sequence[Plan], machine: Machine) -> Machine:
        """The machine as it would be with only these models loaded."""
        held = sum(map(shares.taken_by, pinned), Counter[str]())
        unused = self._capacity - held
        allowed = self._within_limit(self._capacity, pinned) - held

        def freed(device: Device) -> Device:
            return replace(device, memory_free=unused[shares.pool_of(device)], memory_withheld=0)

        cards = tuple(map(freed, machine.accelerators))
        machine = replace(machine, memory_free=unused[HOST], memory_withheld=0, accelerators=cards)
        return shares.limited(machine, {pool: allowed[pool] for pool in held})

    def _within_limit(self, room: Amounts, plans: Sequence[Plan]) -> Amounts:
        """Apply --max-memory. Beside a card, that is for main memory only if a model runs there."""
        if self._max_memory is None or not plans:
            return room
        on_host = any(plan.setup.device.kind == "cpu" or plan.setup.device.integrated for plan in plans)
        models = [plan.model for plan in plans]
        limits = limit.amounts_within(self._max_memory, plans[0].job.machine, models, on_host)
        if on_host:  # The gateway may have grown beyond its estimate.
            ours = psutil.Process().memory_info().rss + limit.KEEPER_BYTES * len(plans)
            limits[HOST] = min(limits[HOST], self._max_memory - ours)
        return room & Counter({**room, **limits})
