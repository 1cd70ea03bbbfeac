"""Runs a model on an engine that we start: restarts it when it fails, and unloads it while it is idle."""

from contextlib import ExitStack
from functools import partial

from launcher.causes import ExitCode
from launcher.errors import StokerError, during
from launcher.facts.gather import gather_facts
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.planning.plan import Facts, Plan
from launcher.process.other_load import OtherLoad
from launcher.provisioning.provisioner import Provisioner
from launcher.server import measurements, weights
from launcher.server.engine import EngineProcess
from launcher.server.runner import ModelRunner, Ready, ServerContext
from launcher.server.speed_notes import SpeedNotes
from launcher.server.starts import Starter
from launcher.workspace import Workspace

BACK_OFF = (0.5, 2, 8)  # seconds before each restart; after one more failure the model has failed
RETRY_SECONDS = 60  # for a failed model, while others keep the server running
STABLE_SECONDS = 300  # after this long, earlier failures are forgotten
ENGINE_LOGS_KEPT = len(BACK_OFF) + 1


class Supervisor(ModelRunner):
    def __init__(self, model: str, proxy: EngineProxy, server: ServerContext, workspace: Workspace) -> None:
        super().__init__(proxy, server, workspace)
        self._model = model
        self._facts: Facts | None = None
        self._failures = 0  # in a row
        self._folders_in_use = ExitStack()  # which `serve cache --clean` must leave alone

    def use_facts(self, facts: Facts) -> None:
        """Plan from these, such as a share of the machine. Otherwise the first start gathers its own."""
        self._facts = facts
        self.proxy.name = facts.name
        self.proxy.task = facts.models[0].task

    def run(self) -> None:
        facts = self._facts or gather_facts(self._model, self.workspace.settings, to_run=True)
        self.use_facts(facts)
        self._starter = Starter(
            Provisioner(facts, self.workspace, self._folders_in_use),
            partial(self.server.ledger.loading, self.proxy, workspace=self.workspace),
            self._note_log,
        )
        try:
            engine = self._starter.first_start()
            self.workspace.reporter.fact("Memory", measurements.note_start(engine, is_alone=not facts.share))
            with during("serve"):
                while True:
                    error = self._serve(engine)
                    self._stop_engine()
                    engine = self._start_again(engine.plan, error)
        finally:
            with self._folders_in_use:
                self._stop_engine()

    def _stop_engine(self) -> None:
        self._starter.stop_engine()
        self.server.ledger.release(self.proxy)

    def _serve(self, engine: EngineProcess) -> StokerError | None:
        """Serve until the engine fails, and return why; or until the model is unloaded."""
        speeds = SpeedNotes(engine.plan, self.proxy.traffic.lone_replies, OtherLoad(engine.processes()))

        def is_done() -> bool:
            speeds.update()
            return self._try_to_unload()

        self._open(
            Ready(engine.plan, engine.process.pid, engine.doubt), engine.upstream, engine.plan.to_json()
        )
        self.wanted.clear()
        since = self.server.clock.now()
        try:
            engine.watch(self.proxy.traffic, self._liveness(), is_done)
        except StokerError as error:
            self._close(error.message)
            measurements.note_failure(error, engine.plan)
            if self.server.clock.now() - since > STABLE_SECONDS:
                self._failures = 0
            return error
        finally:
            speeds.close()
        self._failures = 0
        return None

    def _try_to_unload(self) -> bool:
        if not self.server.ledger.must_unload(self.proxy):
            return False
        limit = self.workspace.settings.idle_unload or 0
        why = "to make room for another model"
        if self.proxy.idle_seconds > limit:
            why = f"after {limit:g} s without a request"
        if not self.gateway.run(self.proxy.unload()):
            return False
        self.workspace.reporter.fact("Unloaded", f"{why}; the next request loads it")
        return True

    def _start_again(self, last: Plan, error: StokerError | None) -> EngineProcess:
        try:
            if error is None:
                return self._reload(last)
            if error.cause == weights.CAUSE:
                self._failures = 0
                self._starter.warn(error, "Restarting it with the new weights.")
                return weights.start_when_written(last, self._starter.restart, self.workspace)
        except StokerError as again:
            error = again
            self._close(error.message)
        while True:
            self._back_off(error)
            try:
                return self._starter.restart()
            except StokerError as again:
                error = again

    def _reload(self, last: Plan) -> EngineProcess:
        self.server.on_change()
        self._wait_until_wanted()
        self._become(ModelState.STARTING)
        self.server.ledger.reserve(self.proxy, last, self.workspace)  # The new plan goes by what is free.
        return self._starter.restart()

    def _back_off(self, error: StokerError) -> None:
        """Wait before the next restart. Raises if no model of the server is left."""
        self._stop_engine()
        if self._failures < len(BACK_OFF) and error.cause != "model-not-found":
            pause = BACK_OFF[self._failures]
        else:
            pause = RETRY_SECONDS
            self._become(ModelState.FAILED)
            if self.server.have_all_failed():
                raise self._as_final(error)
        self._failures += 1
        self._starter.warn(error, f"Restarting it in {pause:g} s.")
        self.server.clock.pause(pause, self.workspace)

    def _as_final(self, error: StokerError) -> StokerError:
        message = error.message
        if error.cause != "model-not-found":
            message = f"The engine failed {self._failures + 1} times in a row. The last time: {message}"
        return StokerError(error.cause, message, error.fix, ExitCode.ENGINE_FAILED, error.details)

    def _note_log(self, log: str) -> None:
        self.logs = (*self.logs, log)[-ENGINE_LOGS_KEPT:]
        self.server.on_change()
