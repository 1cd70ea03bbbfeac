"""How much memory the models of one server may take together."""

from collections import Counter
from collections.abc import Sequence

import psutil

from launcher.config import Settings
from launcher.hardware.machine import Machine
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
        return limit.beside(pinned, shares.with_free(machine, self._capacity), self._max_memory)

    def _within_limit(self, room: Amounts, plans: Sequence[Plan]) -> Amounts:
        if self._max_memory is None or not plans:
            return room
        limits = limit.amounts_for(self._max_memory, plans)
        if HOST in limits:  # The gateway may have grown beyond its estimate.
            ours = psutil.Process().memory_info().rss + limit.KEEPER_BYTES * len(plans)
            limits[HOST] = min(limits[HOST], self._max_memory - ours)
        return room & Counter({**room, **limits})
