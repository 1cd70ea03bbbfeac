"""A model that is loaded at the start, and restarted when its engine fails."""

from launcher.causes import ExitCode
from launcher.errors import StokerError, during
from launcher.facts.gather import gather_facts, refresh_facts
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.planning.plan import Facts, Plan
from launcher.server import weights
from launcher.server.engine import EngineProcess
from launcher.server.engine_runner import RETRY_SECONDS, EngineRunner
from launcher.server.runner import ServerContext
from launcher.server.starts import warn
from launcher.workspace import Workspace


class Supervisor(EngineRunner):
    def __init__(self, model: str, proxy: EngineProxy, server: ServerContext, workspace: Workspace) -> None:
        super().__init__(model, proxy, server, workspace)
        self._facts: Facts | None = None

    @property
    def is_pinned(self) -> bool:
        """Only a model that may be unloaded when idle also leaves for another."""
        return self.proxy.is_pinned or self.workspace.settings.idle_unload is None

    def use_facts(self, facts: Facts) -> None:
        """Plan from these, such as a share of the machine. Otherwise the first start gathers its own."""
        self._facts = facts
        self.proxy.name = facts.name
        self.proxy.task = facts.models[0].task

    def run(self) -> None:
        facts = self._facts or gather_facts(self.model, self.workspace.settings, to_run=True)
        self.use_facts(facts)
        try:
            engine = self._new_starter(facts).first_start()
            self._note_memory(engine, is_alone=not facts.share and self.server.ledger.is_alone(self))
            with during("serve"):
                while True:
                    error = self._serve(engine)
                    self._stop_engine()
                    engine = self._start_again(engine.plan, error)
        finally:
            with self._folders_in_use:
                self._stop_engine()

    def _start_again(self, last: Plan, error: StokerError | None) -> EngineProcess:
        try:
            if error is None:
                self._wait_until_wanted()
                self._become(ModelState.STARTING)
                return self._restart()
            if error.cause == weights.CAUSE:
                self._failures = 0
                warn(self.workspace, error, "Restarting it with the new weights.")
                return weights.start_when_written(last, self._restart, self.workspace)
        except StokerError as again:
            error = again
            self._close(error.message)
        while True:
            self._back_off(error)
            try:
                return self._restart()
            except StokerError as again:
                error = again

    def _restart(self) -> EngineProcess:
        """Plan again for the memory that is free now."""
        assert self._starter is not None
        self._stop_engine()
        provisioner = self._starter.provisioner
        provisioner.facts = self._with_room(refresh_facts(provisioner.facts))
        return self._starter.start_once()

    def _back_off(self, error: StokerError) -> None:
        """Wait before the next restart. Raises if no model of the server is left."""
        self._stop_engine()
        pause = self._next_pause()
        if pause == RETRY_SECONDS or error.cause == "model-not-found":
            pause = RETRY_SECONDS
            self._become(ModelState.FAILED)
            if self.server.have_all_failed():
                raise self._as_final(error)
        warn(self.workspace, error, f"Restarting it in {pause:g} s.")
        self.server.clock.pause(pause, self.workspace)

    def _as_final(self, error: StokerError) -> StokerError:
        message = error.message
        if error.cause != "model-not-found":
            message = f"The engine failed {self._failures} times in a row. The last time: {message}"
        return StokerError(error.cause, message, error.fix, ExitCode.ENGINE_FAILED, error.details)
