"""Lists and removes what Stoker keeps under STOKER_HOME, and its downloads in every store."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.backend.installs import RECORD
from launcher.facts import calibrations, learned, sound_starts
from launcher.files import folder_size
from launcher.provisioning.publishing import MANIFEST, remove_abandoned_drafts
from launcher.stores.table import remote_stores
from launcher.workspace import exclusive_use

KINDS = {
    "prepared/[!.]*": "model",
    "engines/*": "engine",
    "builds/*/": "kernels",
    "packages": "downloads",
    sound_starts.FOLDER: "checks",
    calibrations.FOLDER: "calibrations",
    f"{learned.TUNINGS}/*": "tunings",
    f"{learned.SPEEDS}/*": "speeds",
}
UNFINISHED = "partial"
DOWNLOADED = "weights"  # in a cache that no other program manages
SHARED = "hub"  # in a cache that other programs download into too; only `serve rm` tells whose they are


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    name: str
    path: Path
    bytes: int
    in_use: bool


def list_entries(home: Path) -> Iterator[CacheEntry]:
    for kind, name, folder in _folders(home):
        if not folder.is_dir():
            continue
        with suppress(FileNotFoundError):
            with exclusive_use(folder) as unused:
                pass
            yield CacheEntry(kind, name, folder, folder_size(folder), not unused)


def _folders(home: Path) -> Iterator[tuple[str, str, Path]]:
    for pattern, kind in KINDS.items():
        for folder in sorted(home.glob(pattern)):
            yield kind, folder.name, folder
    for store in remote_stores():
        cache = store.cache(home)
        for name in cache.model_names():
            label = name.replace("/", "--")
            yield UNFINISHED, label, cache.unfinished_folder(name)
            if not any(cache.model_folder(name).glob("snapshots/*")):
                continue
            if cache.is_ours:
                yield DOWNLOADED, f"{store.name}--{label}", cache.model_folder(name)
            else:
                yield SHARED, name, cache.model_folder(name)


def remove(folder: Path) -> bool:
    """Remove a folder, unless it is in use. Returns whether it was removed."""
    with exclusive_use(folder) as unused:
        if unused:
            remove_unused(folder)
    return unused


def remove_unused(folder: Path) -> None:
    """Remove a folder that the caller has locked. Of a link, only the link is removed."""
    if folder.is_symlink():
        folder.unlink()
        return
    for record in (RECORD, MANIFEST):  # First, so that a half-removed folder is never used.
        (folder / record).unlink(missing_ok=True)
    shutil.rmtree(folder)
    remove_abandoned_drafts(folder.parent)
