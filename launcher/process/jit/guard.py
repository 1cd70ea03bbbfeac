"""`serve guard`: runs any program, and restarts it if it waits for a build lock whose owner is dead."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.errors import StokerError
from launcher.process.jit.locks import program_root
from launcher.process.jit.repair import repair
from launcher.process.jit.watch import LockWatch, lock_timeout
from launcher.process.kept import KeptProcess, child_environment
from launcher.process.stacks import StackDumper
from launcher.process.watchdog import Watchdog
from launcher.workspace import Workspace

RESTARTS = 3


def run_guarded(command: Sequence[str], variables: Mapping[str, str], workspace: Workspace) -> int:
    restarts = 0
    while True:
        _wait_until_clear(program_root(), workspace)
        try:
            return _run(command, variables, workspace)
        except StokerError as error:
            restarts += 1
            if error.cause != "jit-lock-stale" or restarts > RESTARTS:
                raise
            workspace.reporter.warn(f"{error.message} Stopped it, to clear the lock and start it again.")


def _wait_until_clear(root: Path, workspace: Workspace) -> None:
    limit = workspace.settings.lock_timeout
    owned = repair(root, workspace.reporter)
    if not owned:
        return
    title = f"Waiting for {owned[0].owner}, which holds {owned[0].path}"
    with workspace.reporter.stage("wait", title) as stage:
        while owned := repair(root, workspace.reporter):
            if stage.elapsed > limit:
                raise lock_timeout(owned[0], limit)
            time.sleep(0.2)


def _run(command: Sequence[str], variables: Mapping[str, str], workspace: Workspace) -> int:
    with tempfile.TemporaryDirectory(dir=workspace.folder("run"), prefix="guard-") as scratch:
        stacks = StackDumper(Path(scratch, "stacks"))
        watchdog = Watchdog()
        watch = LockWatch(program_root(), workspace, stacks)
        env = stacks.enabled_in({**child_environment(), **variables})
        with KeptProcess(command, env) as process:
            while (code := process.wait(0.25)) is None:
                watchdog.tick(process)
                watch.check(process, watchdog.idle_seconds)
    return code
