"""The folders under STOKER_HOME/engines, each with a record that is written once its install is whole."""

import csv
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from launcher.config import Settings
from launcher.files import read_record, write_json
from launcher.workspace import Workspace, in_use

RECORD = "stoker-environment.json"
FILE_LIST = "stoker-files.json"
FORMAT = 1
EMPTY_RECORD: dict[str, Any] = {
    "format": FORMAT,
    "packages": {},
    "accelerator": "cpu",
    "cuda": [],
    "pins": [],
}


def install_once(folder: Path, workspace: Workspace, fill: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Install into the folder, unless that is done, and return its record. `fill` runs under a lock.

    `fill` returns the record: JSON, whose "executable" is a path in the folder. A failure removes the folder.
    """
    with workspace.lock(workspace.folder("locks") / folder.name, f"installing {folder.name}"):
        record = _read(folder)
        if not record:
            shutil.rmtree(folder, ignore_errors=True)  # No draft and rename: installs hold absolute paths.
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with in_use(folder), in_use(workspace.folder("packages")):
                    record = EMPTY_RECORD | fill()
                    if not _is_venv(folder):  # Its packages list their own files.
                        write_json(folder / FILE_LIST, {"format": FORMAT, "files": _list_files(folder)})
                    write_json(folder / RECORD, record)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    return record


def finished_installs(settings: Settings, pattern: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each finished install whose folder matches the glob pattern, with its record."""
    for home in filter(None, (settings.home, settings.shared_home)):
        for folder in sorted(home.glob(f"engines/{pattern}")):
            if record := _read(folder):
                yield folder, record


def find_damage(folder: Path) -> str | None:
    """Describe the first missing or changed file, if there is one. This takes a fraction of a second."""
    record = read_record(folder / RECORD, FORMAT) or EMPTY_RECORD
    listed = (read_record(folder / FILE_LIST, FORMAT) or {}).get("files", {})
    sizes = {os.path.join(folder, name): {size} for name, size in listed.items()}
    packages = {"python"}
    for listing in folder.glob("lib/python*/site-packages/*.dist-info/RECORD"):
        packages.add(canonicalize_name(listing.parent.name.partition("-")[0]))
        with open(listing, newline="", encoding="utf-8", errors="replace") as rows:
            for row in csv.reader(rows):
                if len(row) == 3 and row[2].isdecimal() and not row[0].endswith(".pyc"):
                    # Two packages may both bring a file, and then either's size is right.
                    sizes.setdefault(os.path.join(listing.parents[1], row[0]), set()).add(int(row[2]))
    lost = set(record["packages"]) - packages
    if lost and _is_venv(folder):
        return f"the package {min(lost)} is gone"
    for path, expected in sizes.items():
        if not os.path.exists(path):
            return f"{os.path.relpath(path, folder)} is gone"
        if os.path.getsize(path) not in expected:
            return f"{os.path.relpath(path, folder)} has changed"
    return None


def _is_venv(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists()


def _list_files(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def _read(folder: Path) -> dict[str, Any] | None:
    record = read_record(folder / RECORD, FORMAT)
    return record if record and (folder / record["executable"]).exists() else None
