"""Which model holds which memory, and whose turn it is to load."""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.hardware.machine import Machine
from launcher.planning.fit.shares import Amounts, free_in, taken_by
from launcher.planning.plan import Plan
from launcher.server.eviction import Resident, choose_evictions
from launcher.workspace import Workspace


class MemoryLedger:
    """Shared by the threads of all models."""

    def __init__(self) -> None:
        self._capacity: Amounts = Counter()  # the most that was ever seen free
        self._plans: dict[EngineProxy, Plan] = {}  # of the models that are loaded or loading
        self._waiting: set[EngineProxy] = set()  # for memory
        self._turn = threading.Lock()

    def note_machine(self, machine: Machine) -> None:
        self._capacity = self._capacity | free_in(machine)

    def reserve(self, model: EngineProxy, plan: Plan, workspace: Workspace) -> None:
        """Enter the plan's memory, and wait for the idle models that must leave for it."""
        self.note_machine(plan.job.machine)
        self._plans[model] = plan
        self._waiting.add(model)
        try:
            while self._shortfall() and self._evictions():
                workspace.pause(0.1)
        finally:
            self._waiting.discard(model)

    def release(self, model: EngineProxy) -> None:
        self._plans.pop(model, None)

    def must_unload(self, model: EngineProxy) -> bool:
        return model.name in self._evictions()

    @contextmanager
    def loading(self, model: EngineProxy, plan: Plan, workspace: Workspace) -> Iterator[None]:
        """Reserve the memory. Models load on accelerators in turn: an engine sizes itself by what is free."""
        self.reserve(model, plan, workspace)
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

    def _shortfall(self) -> Amounts:
        """The memory that is missing. It is no reason to unload a model while none waits for it."""
        if not self._waiting:
            return Counter()
        return sum(map(taken_by, self._plans.copy().values()), Counter[str]()) - self._capacity

    def _evictions(self) -> set[str]:
        residents = [
            Resident(model.name, taken_by(plan), _idle_seconds(model), plan.job.settings.idle_unload)
            for model, plan in self._plans.copy().items()
        ]
        return choose_evictions(residents, self._shortfall())


def _idle_seconds(model: EngineProxy) -> float:
    if model.state is ModelState.UNLOADED:  # Its engine is still ending, and is worth waiting for.
        return math.inf
    return model.idle_seconds if model.state is ModelState.READY else 0
