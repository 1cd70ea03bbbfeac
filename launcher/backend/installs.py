"""The folders under STOKER_HOME/engines, each with a record that is written once its install is whole."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from launcher.files import read_record, write_json
from launcher.settings import Settings
from launcher.workspace import Workspace, in_use

RECORD = "stoker-environment.json"
FORMAT = 1
EMPTY_RECORD = {"format": FORMAT, "packages": {}, "accelerator": "cpu", "cuda": [], "pins": []}


def install_once(folder: Path, workspace: Workspace, fill: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The folder's record. If it has none, `fill` builds the folder under a lock and returns one.

    A record is a JSON object, whose "executable" is a path inside the folder. A failure removes the folder.
    """
    with workspace.lock(workspace.folder("locks") / folder.name, f"installing {folder.name}"):
        if not (record := _read(folder)):
            shutil.rmtree(folder, ignore_errors=True)  # No draft and rename: installs hold absolute paths.
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with in_use(folder), in_use(workspace.folder("packages")):
                    write_json(folder / RECORD, record := EMPTY_RECORD | fill())
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    return record


def finished_installs(settings: Settings, pattern: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each folder whose name matches the glob pattern, with its record."""
    for home in filter(None, (settings.home, settings.shared_home)):
        for folder in sorted(home.glob(f"engines/{pattern}")):
            if record := _read(folder):
                yield folder, record


def _read(folder: Path) -> dict[str, Any] | None:
    record = read_record(folder / RECORD, FORMAT)
    return record if record and (folder / record["executable"]).exists() else None
