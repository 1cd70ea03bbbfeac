"""Removes a model's download, and the copies and records that Stoker made of it."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher.errors import StokerError, during
from launcher.provisioning.belongings import Belongings, find_belongings
from launcher.provisioning.cleanup import DOWNLOADED, remove_unused
from launcher.stores.disk_files import files_under
from launcher.stores.download_cache import Foreign
from launcher.workspace import Workspace, exclusive_use


@dataclass(frozen=True)
class Removed:
    kind: str  # "weights", "model" for a prepared copy, or "records"
    path: Path
    bytes: int


@dataclass(frozen=True)
class Removal:
    model: str
    removed: tuple[Removed, ...]
    left: tuple[Foreign, ...]  # If there are any, `serve list` may still show the model.

    @property
    def freed_bytes(self) -> int:
        return sum(each.bytes for each in self.removed)

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "freed_bytes": self.freed_bytes,
            "removed": [{**asdict(each), "path": str(each.path)} for each in self.removed],
            "left": [{**asdict(each), "path": str(each.path)} for each in self.left],
        }


@during("prepare")
def remove_model(model: str, workspace: Workspace) -> Removal:
    """Remove what Stoker keeps of a model. It uses no network.

    Raises a StokerError, and removes nothing, if no such model is here (`model-not-found`), if an engine
    uses it (`model-in-use`), or if none of its files are Stoker's (`model-not-ours`).
    """
    found = find_belongings(model, workspace.settings)
    if found.foreign and not (found.downloaded or found.copies):
        raise _not_ours(found)
    removed = []
    with ExitStack() as locks:
        for folder in filter(os.path.isdir, [*filter(None, [found.download_folder]), *found.copies]):
            if not locks.enter_context(exclusive_use(folder)):
                fix = "`serve ps` shows the servers. Free it with `serve unload MODEL`, or `serve stop`."
                message = f"{found.model} is in use, by an engine or a download."
                raise StokerError("model-in-use", message, fix)
        for copy in found.copies:
            removed.append(Removed("model", copy, _freed_by(files_under(copy))))
            remove_unused(copy)
        if found.download_folder and found.downloaded:
            removed.append(Removed(DOWNLOADED, found.download_folder, _freed_by(found.downloaded)))
            for file in found.downloaded:
                file.unlink(missing_ok=True)
            _remove_empty_folders(found.download_folder)
    if found.records:
        removed.append(Removed("records", workspace.settings.home, _freed_by(found.records)))
        for record in found.records:
            record.unlink(missing_ok=True)
            if record.parent.parent != workspace.settings.home:  # a model's own folder of records
                _remove_empty_folders(record.parent)
    return Removal(found.model, tuple(removed), found.foreign)


def _not_ours(found: Belongings) -> StokerError:
    places = "; ".join(f"{each.path}: {each.reason}" for each in found.foreign)
    message = f"Stoker has no files of its own for {found.model}, and leaves {places}."
    return StokerError("model-not-ours", message, found.foreign[0].advice)


def _freed_by(files: Iterable[Path]) -> int:
    """A file that has another hard link frees nothing, and neither do the holes in a sparse one."""
    statuses = (file.lstat() for file in files if not file.is_symlink())
    return sum(min(each.st_size, 512 * each.st_blocks) for each in statuses if each.st_nlink == 1)


def _remove_empty_folders(folder: Path) -> None:
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(inner)
