"""The life of a model that we start: restart its engine if it dies, and unload it while it is idle."""

import time
from contextlib import ExitStack

from launcher.causes import ExitCode
from launcher.errors import StokerError, during
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.planning.plan import Facts, Plan
from launcher.provisioning.provisioner import Provisioner
from launcher.server import measurements, weights
from launcher.server.engine import Engine
from launcher.server.life import ModelLife, Ready
from launcher.server.starts import Starter
from launcher.workspace import Workspace

BACK_OFF = (0.5, 2, 8)  # seconds before each restart; after one more failure the model has failed
RETRY_SECONDS = 60  # for a failed model, while others keep the server running
STABLE_SECONDS = 300  # after this long, earlier failures are forgotten


class Supervisor(ModelLife):
    def __init__(self, facts: Facts, proxy: EngineProxy, gateway: Gateway, workspace: Workspace) -> None:
        super().__init__(proxy, gateway, workspace)
        proxy.name, proxy.task = facts.name, facts.models[0].task
        self._held, self._running = ExitStack(), ExitStack()
        self._starter = Starter(Provisioner(facts, workspace, self._held), self._running, self._note_log)
        self._has_machine_alone = not facts.share
        self._failures = 0

    def run(self) -> None:
        with self._held, self._running:
            engine = self._starter.first_start()
            self.workspace.reporter.fact("Memory", measurements.note_start(engine, self._has_machine_alone))
            self._held.enter_context(during("serve"))
            while True:
                error = self._serve(engine)
                if error is None:
                    engine = self._reload()
                elif error.cause == weights.CAUSE:
                    engine = self._restart_with_new_weights(error, engine.plan)
                else:
                    engine = self._restart(error)

    def _serve(self, engine: Engine) -> StokerError | None:
        """Until the engine fails, or is unloaded. Either way it has ended on return."""
        ready = Ready(engine.plan, engine.process.pid, engine.doubt)
        self._open(ready, engine.upstream, engine.plan.to_json())
        since = time.monotonic()
        if error := engine.watch(self.proxy.traffic, self._liveness(), self._unloads):
            self.gateway.close(self.proxy, error.message)
            measurements.note_failure(error, engine.plan)
        self._running.close()
        if not error or time.monotonic() - since > STABLE_SECONDS:
            self._failures = 0
        return error

    def _unloads(self) -> bool:
        limit = self.workspace.settings.idle_unload
        return limit is not None and self.proxy.idle_seconds > limit and self.gateway.unload(self.proxy)

    def _reload(self) -> Engine:
        idle = self.workspace.settings.idle_unload
        self.workspace.reporter.fact("Unloaded", f"after {idle:g} s without a request; the next one loads it")
        self._become("unloaded")
        while not self.proxy.wanted.wait(0.1):
            self.workspace.raise_if_cancelled()
        self._become("starting")
        try:
            return self._starter.restart()
        except StokerError as error:
            self.gateway.close(self.proxy, error.message)
            return self._restart(error)

    def _restart_with_new_weights(self, error: StokerError, plan: Plan) -> Engine:
        self._failures = 0
        self._become("restarting")
        self._starter.warn(error, "Restarting it with the new weights.")
        try:
            return weights.start_when_written(plan, self._starter.restart, self.workspace)
        except StokerError as again:
            return self._restart(again)

    def _restart(self, error: StokerError) -> Engine:
        while True:
            if self._failures < len(BACK_OFF) and error.cause != "model-not-found":
                pause = BACK_OFF[self._failures]
                self._become("restarting")
            else:
                if not self.gateway.has_several_models:
                    raise self._as_final(error)
                pause = RETRY_SECONDS
                self._become("failed", self._as_final(error))
            self._failures += 1
            self._starter.warn(error, f"Restarting it in {pause:g} s.")
            self.workspace.pause(pause)
            try:
                return self._starter.restart()
            except StokerError as again:
                error = again

    def _as_final(self, error: StokerError) -> StokerError:
        message = f"The engine failed {self._failures + 1} times in a row. The last time: {error.message}"
        message = error.message if error.cause == "model-not-found" else message
        return StokerError(error.cause, message, error.fix, ExitCode.ENGINE_FAILED, error.details)
