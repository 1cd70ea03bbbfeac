"""Runs a helper process to its end: a download, an install, a conversion or a build."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.errors import StokerError
from launcher.files import free_space
from launcher.process.failure import FROM_OUTSIDE, describe_exit, explain_failure, fatal_signal
from launcher.process.kept import KeptProcess, child_environment
from launcher.process.watchdog import Watchdog
from launcher.report import Stage
from launcher.units import MIB
from launcher.workers import messages
from launcher.workspace import Workspace

STEP_COUNTER = re.compile(r"\[ *(\d+)/ *(\d+)\] ")  # ninja's and llama-quantize's
FULL_DISK = 4 * MIB  # or less is free


def run_task(
    command: Sequence[str],
    workspace: Workspace,
    stage: Stage,
    *,
    cause: str = "install-failed",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    show_output: bool = False,
    is_silent: bool = False,
) -> Any:
    """Run a command to its end, and return the result that it sent, if any. A failure raises `cause`.

    It is stopped after --stall-timeout without progress, or after --start-timeout if it `is_silent`.
    """
    watchdog = Watchdog()
    received: dict[str, Any] = {}

    def on_line(line: str) -> None:
        message = messages.parse(line)
        if message is not None:
            watchdog.progress()
            stage.done += message.pop("advance", 0)
            stage.detail = message.pop("detail", stage.detail)
            if warning := message.pop("warning", None):
                workspace.reporter.warn(warning)
            received.update(message)
            return
        watchdog.note_line(line)
        workspace.reporter.engine_output(line)
        if steps := STEP_COUNTER.match(line):
            stage.unit = "steps"
            stage.done, stage.total = map(int, steps.groups())
        elif show_output and not line.startswith(" "):
            stage.detail = line

    limit = workspace.settings.start_timeout if is_silent else workspace.settings.stall_timeout
    environment = {**child_environment(), **(env or {})}
    log = workspace.new_log(stage.name)
    with KeptProcess(command, environment, log=log, on_line=on_line, cwd=cwd, stop_seconds=0.5) as process:
        while (code := process.wait(0.25)) is None:
            workspace.raise_if_cancelled()
            watchdog.tick(process)
            if watchdog.idle_seconds > limit:
                what = f"{stage.title}: no progress for {limit:g} s"
                raise explain_failure(what, process, "stalled", diagnose=False)
    if "error" in received:
        raise StokerError(**received["error"])
    if code:
        what = f"{stage.title}: the process {describe_exit(code)}"
        # A kill or a full disk leaves no message, or one that points elsewhere, such as "iostream error".
        if fatal_signal(code) in FROM_OUTSIDE:
            raise explain_failure(what, process, "killed", diagnose=False)
        if free_space(cwd or workspace.settings.home) < FULL_DISK:
            raise explain_failure(what, process, "disk-full", diagnose=False)
        raise explain_failure(what, process, cause)
    return received.get("result")
