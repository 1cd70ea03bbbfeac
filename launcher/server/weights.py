"""Weights that are overwritten while they are served. Engines map them, and would then write nonsense."""

import time
from pathlib import Path

from launcher.errors import StokerError
from launcher.files import WatchedFiles
from launcher.planning.plan import Plan
from launcher.provisioning import store
from launcher.workspace import Workspace

CAUSE = "weights-changed"
QUIET_SECONDS = 2  # without a write, after which a copy is taken to have ended


def watch_weights(plan: Plan) -> WatchedFiles:
    return WatchedFiles(path for part in plan.parts for path in _weight_files(part))


def overwritten(path: Path) -> StokerError:
    return StokerError(CAUSE, f"{path} was overwritten while it was served.")


def await_end_of_writing(plan: Plan, workspace: Workspace) -> None:
    """A copy of many gigabytes takes minutes, and a start meanwhile would find the files damaged."""
    with workspace.reporter.stage("wait", "Waiting until the weights are written") as stage:
        last_change, seen = time.monotonic(), _stamps(plan)
        while time.monotonic() - last_change < QUIET_SECONDS:
            if stage.elapsed > workspace.settings.start_timeout:
                return
            workspace.pause(0.25)
            if (now := _stamps(plan)) != seen:
                last_change, seen = time.monotonic(), now


def _stamps(plan: Plan) -> dict[Path, int]:
    stamps = {}
    for part in plan.parts:
        for path in _weight_files(part):
            try:
                stamps[path] = path.stat().st_ctime_ns
            except OSError:
                continue  # The next start says that it has gone.
    return stamps


def _weight_files(plan: Plan) -> list[Path]:
    """Those that the engine loads. It reads configs and tokenizers only once."""
    weights, originals = plan.model.weights, plan.model.origin_by_file
    names = {*weights.files, weights.projector}
    if not plan.recipe.needs_copy:
        origin = plan.model.origin
        return [origin.folder / actual for name, actual in origin.files.items() if name in names]
    return [
        path
        for name, path in store.files_in(plan.model_folder).items()
        if name in names or not (name in originals or name.endswith((".json", ".jinja")))
    ]
