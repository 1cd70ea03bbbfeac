"""Which model holds which memory, which wait for some, and whose turn it is to load."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.gather import find_machine
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.hardware.machine import Machine
from launcher.planning.fit.shares import HOST, Amounts, free_in, taken_by
from launcher.planning.plan import Plan
from launcher.server.budget import Budget
from launcher.server.eviction import Resident, Schedule, Waiter, schedule
from launcher.server.spares import Spare, Spares, in_use_at_start, in_use_while_serving
from launcher.workspace import Workspace

RESCHEDULE_SECONDS = 0.05


class Tenant(Protocol):
    """A model's runner, as the ledger sees it."""

    proxy: EngineProxy
    workspace: Workspace

    @property
    def is_pinned(self) -> bool: ...

    def measure(self) -> Amounts:
        """What its engine holds now, as far as that can be told."""

    def raise_if_unwanted(self) -> None:
        """End its wait for memory, if there is no reason to load it any more."""


@dataclass
class _Entry:
    plan: Plan
    memory: Amounts
    in_use: Amounts  # The rest is cache that it has not filled yet, which spares may borrow.
    replaces: Spare | None = None  # its own sleeping engine
    asked: float = field(default_factory=time.monotonic)
    admitted: float | None = None
    ready: float | None = None


class MemoryLedger:
    """Shared by the threads of all models."""

    def __init__(self, settings: Settings) -> None:
        self._budget = Budget(settings)
        self._entries: dict[Tenant, _Entry] = {}  # in the order in which they asked
        self._spares = Spares()
        self._changed = threading.Condition()
        self._releases = 0
        self._turn = threading.Lock()

    def machine_for(self, name: str, machine: Machine) -> Machine:
        """From a fresh reading, the machine as it would be once every model that may leave had left."""
        with self._changed:
            self._note_machine(machine)
            return self._without_evictable(name, machine)

    def has_room_for(self, tenant: Tenant, plan: Plan) -> bool:
        """False if the plan counts on memory that another program or a pinned model has taken since."""
        with self._changed:
            machine = self._without_evictable(tenant.proxy.name, plan.job.machine)
        return taken_by(plan) & free_in(plan.job.machine) <= free_in(machine)

    def holds(self, tenant: Tenant) -> bool:
        return tenant in self._entries

    def is_alone(self, tenant: Tenant) -> bool:
        with self._changed:
            has_sleepers = self._spares.held().keys() - {HOST}
            return not has_sleepers and all(other is tenant for other in self._residents())

    def pinned_names(self) -> list[str]:
        with self._changed:
            return [tenant.proxy.name for tenant in self._residents() if tenant.is_pinned]

    def must_leave(self, tenant: Tenant) -> bool:
        with self._changed:
            return tenant.proxy.name in self._schedule().leaving

    def add_spare(self, spare: Spare) -> None:
        with self._changed:
            self._spares.add(spare)

    def remove_spare(self, spare: Spare) -> None:
        with self._changed:
            self._spares.remove(spare)
            self._changed.notify_all()

    def unclaimed(self) -> Amounts:
        """What neither a loaded model nor a spare holds."""
        with self._changed:
            return self._room([entry.plan for entry in self._residents().values()]) - self._spares.held()

    def enlarge(self, tenant: Tenant, memory: Amounts) -> bool:
        """Let a loaded model hold this much. False if another would have to give way."""
        with self._changed:
            entry = self._entries[tenant]
            fits = memory - entry.memory <= self.unclaimed()
            if fits:
                entry.memory = entry.in_use = entry.memory | memory
            return fits

    def settle(self, tenant: Tenant) -> None:
        """A model takes no more requests, so spares may have what it has claimed and does not hold."""
        with self._changed:
            self._measure_residents()
            if tenant in self._entries:
                entry = self._entries[tenant]
                entry.in_use = tenant.measure() or entry.memory

    def follow_growth(self) -> None:
        """Take back from the spares what they have borrowed, as the engines fill their caches."""
        with self._changed:
            plans = [entry.plan for entry in self._residents().values()]
            if self._spares.held()[HOST] and self._claimed()[HOST] > self._budget.for_plans(plans)[HOST]:
                self._measure_residents()
                self._spares.shrink(Counter({HOST: 0}), self._room(plans))

    def reserve(self, tenant: Tenant, plan: Plan, memory: Amounts, replaces: Spare | None = None) -> None:
        """Wait until this much is the tenant's. Other models leave for it, if need be."""
        self.release(tenant)
        entry = _Entry(plan, memory, memory, replaces)
        with self._changed:
            if not self._budget.is_known:
                self._note_machine(plan.job.machine)
            self._measure_residents()
            self._entries[tenant] = entry
            if self._admit(tenant, entry):
                return
        try:
            with tenant.workspace.reporter.stage("wait", "Waiting for other models to make room"):
                self._wait(tenant, entry)
        except BaseException:
            self.release(tenant)
            raise

    def release(self, tenant: Tenant) -> None:
        with self._changed:
            if self._entries.pop(tenant, None):
                self._releases += 1
                self._changed.notify_all()

    @contextmanager
    def loading(self, tenant: Tenant, plan: Plan, sleeper: Spare | None = None) -> Iterator[None]:
        """Reserve the memory. Models load on accelerators in turn: an engine sizes itself by what is free."""
        memory = taken_by(plan) | sleeper.held() if sleeper else taken_by(plan)
        self.reserve(tenant, plan, memory, sleeper)
        with self._turn_on_accelerators(plan, tenant.workspace):
            yield
        self._entries[tenant].ready = time.monotonic()

    def _wait(self, tenant: Tenant, entry: _Entry) -> None:
        limit = tenant.workspace.settings.start_timeout
        releases = self._releases
        told: frozenset[str] = frozenset()
        while True:
            tenant.raise_if_unwanted()
            machine = None
            if releases != self._releases:  # Only now does it show how much the engine really held.
                releases = self._releases
                machine = find_machine(tenant.workspace.settings)
            with self._changed:
                if machine:
                    self._note_machine(machine)
                if releases != self._releases:
                    continue
                if self._admit(tenant, entry):
                    return
                leaving = self._schedule().leaving
                for other in self._residents():
                    if other.proxy.name in leaving ^ told:
                        other.proxy.wake_runner()
                told = leaving
                if time.monotonic() - entry.asked > limit:
                    message = f"After {limit:g} s, the models that must make room were still busy."
                    raise StokerError("start-timeout", message, "Ask again, or raise --start-timeout.")
                self._changed.wait(RESCHEDULE_SECONDS)

    @contextmanager
    def _turn_on_accelerators(self, plan: Plan, workspace: Workspace) -> Iterator[None]:
        if plan.setup.device.kind == "cpu":
            yield
            return
        if not self._turn.acquire(blocking=False):
            with workspace.reporter.stage("wait", "Waiting for another model to load"):
                while not self._turn.acquire(timeout=0.1):  # That start has deadlines of its own.
                    workspace.raise_if_cancelled()
        try:
            yield
        finally:
            self._turn.release()

    # The methods below are called with `_changed` held.

    def _admit(self, tenant: Tenant, entry: _Entry) -> bool:
        if tenant.proxy.name not in self._schedule().loading:
            return False
        room = self._room([each.plan for each in (*self._residents().values(), entry)])
        entry.in_use = in_use_at_start(entry.plan, entry.memory, self._spares.held())
        if not self._spares.shrink(entry.in_use, room, besides=entry.replaces):
            return False
        self._spares.remove(entry.replaces)
        entry.admitted = time.monotonic()
        return True

    def _measure_residents(self) -> None:
        for tenant, entry in self._residents().items():
            if measured := tenant.measure():
                entry.memory = entry.memory | measured
                if tenant.proxy.is_loaded:
                    entry.in_use = in_use_while_serving(entry.plan, entry.memory, measured)

    def _claimed(self) -> Amounts:
        return sum((entry.memory for entry in self._residents().values()), self._spares.held())

    def _room(self, plans: list[Plan]) -> Amounts:
        taken = (entry.in_use for entry in self._residents().values())
        return self._budget.for_plans(plans) - sum(taken, Counter[str]())

    def _residents(self) -> dict[Tenant, _Entry]:
        return {tenant: entry for tenant, entry in self._entries.items() if entry.admitted is not None}

    def _note_machine(self, machine: Machine) -> None:
        self._budget.note_machine(machine, self._claimed())

    def _without_evictable(self, name: str, machine: Machine) -> Machine:
        others = [(other, entry) for other, entry in self._entries.items() if other.proxy.name != name]
        return self._budget.beside([entry.plan for other, entry in others if other.is_pinned], machine)

    def _schedule(self) -> Schedule:
        now = time.monotonic()
        waiters = [
            Waiter(tenant.proxy.name, entry.memory, now - entry.asked)
            for tenant, entry in self._entries.items()
            if entry.admitted is None
        ]
        if not waiters:
            return Schedule(frozenset(), frozenset())
        residents = [_as_resident(tenant, entry, now) for tenant, entry in self._residents().items()]
        budget = self._budget.for_plans([entry.plan for entry in self._entries.values()])
        return schedule(residents, waiters, budget)


def _as_resident(tenant: Tenant, entry: _Entry, now: float) -> Resident:
    proxy = tenant.proxy
    if entry.ready is None or entry.admitted is None:
        return Resident(proxy.name, entry.memory, tenant.is_pinned)
    if proxy.state is ModelState.UNLOADED:  # Its engine is still ending, and is worth waiting for.
        return Resident(proxy.name, entry.memory, idle_seconds=math.inf)
    idle_seconds = None
    if proxy.is_loaded and not proxy.queue.answering:
        idle_seconds = now - max(proxy.queue.last_answer, entry.ready)
    load_seconds = entry.ready - entry.admitted
    return Resident(proxy.name, entry.memory, tenant.is_pinned, idle_seconds, load_seconds, now - entry.ready)
