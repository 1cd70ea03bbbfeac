"""The life of a server: start an engine, fall back if that fails, restart it if it dies, drain on a stop."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from launcher.causes import ExitCode
from launcher.errors import StokerError, during
from launcher.gateway.server import Gateway
from launcher.planning.plan import Facts, Plan
from launcher.provisioning.provisioner import Provisioner
from launcher.server import measurements
from launcher.server.engine import Engine, running_engine
from launcher.server.remedies import Remedies
from launcher.workspace import Workspace

BACK_OFF = (0.5, 2, 8)  # seconds before each restart; one more failure ends the server
STABLE_SECONDS = 300  # after this long, earlier failures are forgotten

Launcher = Callable[[], AbstractContextManager[Engine]]


@dataclass(frozen=True)
class Ready:
    plan: Plan | None  # None for an attached engine
    engine_pid: int | None
    log: str | None


def supervise(
    facts: Facts, gateway: Gateway, workspace: Workspace, on_ready: Callable[[Ready], None]
) -> NoReturn:
    """Ends only by an error, or by KeyboardInterrupt once the requests have drained."""
    with ExitStack() as held:
        provisioner = Provisioner(facts, workspace, held)
        running = held.enter_context(ExitStack())
        engine, launch = _start_with_fallback(provisioner, running)
        workspace.reporter.fact("Memory", measurements.note_start(engine))
        held.enter_context(during("serve"))
        failures = 0
        while True:
            gateway.open(engine.upstream, engine.plan.to_json())
            since = time.monotonic()
            try:
                on_ready(Ready(engine.plan, engine.process.pid, str(engine.process.log)))
                error = engine.watch(gateway.traffic)
            except KeyboardInterrupt:
                gateway.drain()
                raise
            gateway.close(error.message)
            measurements.note_failure(error, engine.plan)
            running.close()
            failures = 0 if time.monotonic() - since > STABLE_SECONDS else failures
            engine, failures = _restart(lambda: running.enter_context(launch()), error, failures, workspace)


def _start_with_fallback(provisioner: Provisioner, running: ExitStack) -> tuple[Engine, Launcher]:
    workspace, remedies = provisioner.workspace, Remedies()
    while True:
        plan = provisioner.plan()
        try:
            provisioner.install_engine(plan)  # First, so that its torch can convert a pickle.
            plan, prepared = provisioner.prepare(plan)
            launch = partial(running_engine, plan, provisioner.install_engine(plan), prepared.path, workspace)
            with during("start"):
                return running.enter_context(launch()), launch
        except StokerError as error:
            measurements.note_failure(error, plan)
            if not (next_step := remedies.after(error, plan, provisioner.facts)):
                raise
            provisioner.facts, intention = next_step
            workspace.reporter.warn(f"{_with_evidence(error)}\n{intention}")


def _restart(
    start: Callable[[], Engine], error: StokerError, failures: int, workspace: Workspace
) -> tuple[Engine, int]:
    for pause in BACK_OFF[failures:]:
        failures += 1
        workspace.reporter.warn(f"{_with_evidence(error)}\nRestarting it in {pause:g} s.")
        time.sleep(pause)
        try:
            return start(), failures
        except StokerError as again:
            error = again
    message = f"The engine failed {failures + 1} times in a row. The last time: {error.message}"
    raise StokerError(error.cause, message, error.fix, ExitCode.ENGINE_FAILED, error.details)


def _with_evidence(error: StokerError) -> str:
    quoted = [f"  | {line}" for line in error.details.get("evidence", ())[:4]]
    return "\n".join([f"{error.message} [{error.cause}]", *quoted])
