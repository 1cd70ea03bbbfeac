"""A model on an engine that we start: serving until the engine fails, or until the model is unloaded."""

from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from launcher.errors import StokerError
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.planning.fit import shares
from launcher.planning.plan import Facts, Plan
from launcher.process.other_load import OtherLoad
from launcher.provisioning.provisioner import Provisioner
from launcher.server import measurements
from launcher.server.cards import card_of
from launcher.server.engine import EngineProcess
from launcher.server.runner import ModelRunner, Ready, ServerContext
from launcher.server.speed_notes import SpeedNotes
from launcher.server.starts import Starter, with_evidence
from launcher.workspace import Workspace

BACK_OFF = (0.5, 2, 8)  # seconds after each failure in a row
RETRY_SECONDS = 60  # after any further one
STABLE_SECONDS = 300  # after this long, earlier failures are forgotten
ENGINE_LOGS_KEPT = len(BACK_OFF) + 1


class EngineRunner(ModelRunner):
    """Its subclasses decide when the model is loaded, with which plan, and what follows a failure."""

    def __init__(self, model: str, proxy: EngineProxy, server: ServerContext, workspace: Workspace) -> None:
        super().__init__(model, proxy, server, workspace)
        self._failures = 0  # in a row
        self._folders_in_use = ExitStack()  # which `serve cache --clean` and `serve rm` must leave alone
        self._starter: Starter | None = None
        self._engine: EngineProcess | None = None  # while it serves
        self._stops = 0  # of its engines, so far

    @property
    def is_pinned(self) -> bool:
        return self.proxy.is_pinned

    def unload(self) -> None:
        """Return once the engine that runs or starts now has answered its requests, and has ended."""
        stops = self._stops
        while self._stops == stops and self.proxy.state in (ModelState.STARTING, ModelState.READY):
            if self.proxy.is_loaded:
                self.gateway.submit(self.proxy.request_unload()).result()
            self.workspace.pause(0.02)
        while self._stops == stops and self.server.ledger.holds(self):
            self.workspace.pause(0.02)

    def measure(self) -> shares.Amounts:
        engine = self._engine
        if engine is None or engine.plan.setup.device.kind != "cpu":
            return Counter()  # On a card, the ledger sees it in the free memory.
        return Counter({shares.HOST: engine.resident_bytes()})

    def raise_if_unwanted(self) -> None:
        self.workspace.raise_if_cancelled()

    def _new_starter(self, facts: Facts, announced: Plan | None = None) -> Starter:
        provisioner = Provisioner(facts, self.workspace, self._folders_in_use, announced)
        self._starter = Starter(provisioner, self._loading, self._make_room_to_convert, self._note_log)
        return self._starter

    def _with_room(self, facts: Facts) -> Facts:
        """Fresh facts, with the memory of the models that would leave for this one."""
        machine = self.server.ledger.machine_for(self.proxy.name, facts.machine)
        return replace(facts, machine=shares.limited(machine, facts.share))

    def _loading(self, plan: Plan) -> AbstractContextManager[None]:
        return self.server.ledger.loading(self, plan)

    def _make_room_to_convert(self, plan: Plan) -> None:
        needs = [part.recipe.memory_bytes for part in plan.parts if not part.model_folder.exists()]
        if any(needs):
            self.server.ledger.reserve(self, plan, Counter({shares.HOST: max(needs)}))

    def _note_memory(self, engine: EngineProcess, is_alone: bool) -> None:
        self.workspace.reporter.fact("Memory", measurements.note_start(engine, is_alone))

    def _serve(self, engine: EngineProcess) -> StokerError | None:
        """Serve until the engine fails, and return why; or until the model is unloaded."""
        speeds = SpeedNotes(engine.plan, self.proxy.traffic.lone_replies, OtherLoad(engine.processes()))

        def is_done() -> bool:
            speeds.update()
            return self._try_to_unload()

        self._engine = engine
        self.proxy.card = card_of(engine.plan)
        self._open(
            Ready(engine.plan, engine.process.pid, engine.doubt), engine.upstream, engine.plan.to_json()
        )
        since = self.server.clock.now()
        try:
            engine.watch(self.proxy.traffic, self._liveness(), is_done, self.woken)
        except StokerError as error:
            self._end_requests(error.message)
            measurements.note_failure(error, engine.plan)
            if self.server.clock.now() - since > STABLE_SECONDS:
                self._failures = 0
            return error
        finally:
            self._engine = None
            speeds.close()
        self._failures = 0
        return None

    def _end_requests(self, failure: str) -> None:
        """What happens to the model's requests when its engine has failed."""
        self._close(failure)

    def _try_to_unload(self) -> bool:
        why = self._reason_to_unload()
        if not why:
            if self.proxy.queue.is_held:
                self.gateway.run(self.proxy.stay_loaded())
            return False
        self.wanted.clear()  # The proxy sets it again if requests wait.
        if not self.gateway.run(self.proxy.unload()):
            return False
        self.workspace.reporter.fact("Unloaded", f"{why}; the next request loads it")
        return True

    def _reason_to_unload(self) -> str | None:
        if self.proxy.must_unload:
            return "on request"
        if self.proxy.is_expired:
            return f"after {self.proxy.idle_limit:g} s without a request"
        if self.server.ledger.must_leave(self):
            return "to make room for another model"
        return None

    def _stop_engine(self) -> None:
        if self._starter:
            self._starter.stop_engine()
        self.server.ledger.release(self)
        self._stops += 1
        self.server.on_change()

    def _warn(self, error: StokerError, intention: str) -> None:
        self.workspace.reporter.warn(f"{with_evidence(error)}\n{intention}")

    def _next_pause(self) -> float:
        """Count a failure, and return the seconds until the next try."""
        self._failures += 1
        return BACK_OFF[self._failures - 1] if self._failures <= len(BACK_OFF) else RETRY_SECONDS

    def _note_log(self, log: str) -> None:
        self.logs = (*self.logs, log)[-ENGINE_LOGS_KEPT:]
        self.server.on_change()
