"""Watches for weights that are overwritten while they are served: the engine would write nonsense."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from launcher.errors import StokerError
from launcher.planning.plan import Plan
from launcher.process.watched_files import WatchedFiles
from launcher.provisioning.prepare import served_files
from launcher.workspace import Workspace

CAUSE = "weights-changed"
QUIET_SECONDS = 2  # without a write, after which a copy is taken to have ended
HALF_WRITTEN = ("weights-corrupt", "weights-missing")

T = TypeVar("T")
Stamps = dict[Path, int]  # when each file last changed


def watch_weights(plan: Plan) -> WatchedFiles:
    return WatchedFiles(_weight_files(plan))


def overwritten(path: Path) -> StokerError:
    return StokerError(CAUSE, f"{path} was overwritten while it was served.")


def start_when_written(plan: Plan, start: Callable[[], T], workspace: Workspace) -> T:
    """Call `start` once the weights stop changing, and again if it finds half a file: a copy may pause."""
    deadline = time.monotonic() + workspace.settings.start_timeout
    half_written = None
    while True:
        stamps = _await_end_of_writing(plan, workspace, deadline, half_written)
        try:
            return start()
        except StokerError as error:
            if error.cause not in HALF_WRITTEN or time.monotonic() > deadline:
                raise
            workspace.reporter.warn(error.message)
            half_written = stamps


def _await_end_of_writing(
    plan: Plan, workspace: Workspace, deadline: float, half_written: Stamps | None
) -> Stamps:
    with workspace.reporter.stage("wait", "Waiting until the weights are written"):
        last_change = time.monotonic()
        seen = _stamps(plan)
        while time.monotonic() < deadline:
            if seen != half_written and time.monotonic() - last_change > QUIET_SECONDS:
                break
            workspace.pause(0.25)
            now = _stamps(plan)
            if now != seen:
                last_change = time.monotonic()
                seen = now
    return seen


def _stamps(plan: Plan) -> Stamps:
    stamps = {}
    for path in _weight_files(plan):
        with suppress(OSError):  # The next start says that it has gone.
            stamps[path] = path.stat().st_ctime_ns
    return stamps


def _weight_files(plan: Plan) -> Iterator[Path]:
    """The files of the model and its draft that the engine maps into memory. It reads others once."""
    for part in plan.parts:
        model = part.model
        weights = {*model.weights.files, model.weights.projector}
        originals = model.origin_by_file
        for name, path in served_files(part).items():
            is_converted = name not in originals and not name.endswith((".json", ".jinja"))
            if name in weights or is_converted:
                yield path
