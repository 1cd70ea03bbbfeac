"""The life of a server: start an engine, restart it if it dies, drain on a stop."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NoReturn

from launcher.causes import ExitCode
from launcher.errors import StokerError, during
from launcher.gateway.server import Gateway
from launcher.planning.plan import Facts, Plan
from launcher.provisioning.provisioner import Provisioner
from launcher.server import measurements
from launcher.server.engine import Engine
from launcher.server.starts import Starter
from launcher.workspace import Workspace

BACK_OFF = (0.5, 2, 8)  # seconds before each restart; one more failure ends the server
STABLE_SECONDS = 300  # after this long, earlier failures are forgotten


@dataclass(frozen=True)
class Ready:
    plan: Plan | None  # None for an attached engine
    engine_pid: int | None
    log: str | None
    doubt: StokerError | None

    @property
    def sanity(self) -> str:
        return "doubtful" if self.doubt else "ok"


def supervise(
    facts: Facts, gateway: Gateway, workspace: Workspace, on_ready: Callable[[Ready], None]
) -> NoReturn:
    """Ends only by an error, or by KeyboardInterrupt once the requests have drained."""
    with ExitStack() as held, ExitStack() as running:
        starter = Starter(Provisioner(facts, workspace, held), running)
        engine = starter.first_start()
        workspace.reporter.fact("Memory", measurements.note_start(engine))
        held.enter_context(during("serve"))
        failures = 0
        while True:
            ready = Ready(engine.plan, engine.process.pid, str(engine.process.log), engine.doubt)
            gateway.open(engine.upstream, engine.plan.to_json(), ready.sanity)
            since = time.monotonic()
            try:
                on_ready(ready)
                error = engine.watch(gateway.traffic)
            except KeyboardInterrupt:
                gateway.drain()
                raise
            gateway.close(error.message)
            measurements.note_failure(error, engine.plan)
            running.close()
            failures = 0 if time.monotonic() - since > STABLE_SECONDS else failures
            engine, failures = _restart(starter, error, failures)


def _restart(starter: Starter, error: StokerError, failures: int) -> tuple[Engine, int]:
    for pause in BACK_OFF[failures:]:
        failures += 1
        starter.warn(error, f"Restarting it in {pause:g} s.")
        time.sleep(pause)
        try:
            return starter.restart(), failures
        except StokerError as again:
            if again.cause == "model-not-found":
                raise StokerError(again.cause, again.message, again.fix, ExitCode.ENGINE_FAILED) from None
            error = again
    message = f"The engine failed {failures + 1} times in a row. The last time: {error.message}"
    raise StokerError(error.cause, message, error.fix, ExitCode.ENGINE_FAILED, error.details)
