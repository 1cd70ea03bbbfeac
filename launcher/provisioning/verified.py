"""Verifies downloaded files against their checksums. A record of each saves hashing it at every start."""

from collections.abc import Iterable
from pathlib import Path

from launcher.files import digest, read_record, write_json
from launcher.models.origin import Origin, Snapshot
from launcher.provisioning.checksums import hash_files
from launcher.stores.table import store_of
from launcher.units import size
from launcher.workspace import Workspace

FORMAT = 1


def find_damaged(origin: Origin, snapshot: Snapshot, workspace: Workspace, every_file: bool) -> list[str]:
    """The names of the downloaded files that have the wrong checksum.

    Without `every_file`, it hashes only those that the plan found damaged, and large ones
    that another program fetched or that have changed since they were last hashed.
    """
    home = workspace.settings.home
    stamps = _read(origin, home)
    files = {}
    for name, file in snapshot.files.items():
        path = origin.folder / name
        if not file.algorithm or not path.exists():
            continue
        is_unverified = file.is_large and stamps.get(file.checksum) != _stamp(path)
        if every_file or is_unverified or name in origin.damaged:
            files[name] = file
    if not files:
        return []
    total = size(sum(file.size for file in files.values()))
    title = f"Checking {origin.name} against {store_of(snapshot).title}'s hashes ({total})"
    with workspace.reporter.stage("verify", title):
        hashes = {origin.folder / name: file.new_hash() for name, file in files.items()}
        found = hash_files(hashes, workspace.raise_if_cancelled)
    whole = [name for name, file in files.items() if found[origin.folder / name] == file.checksum]
    damaged = [name for name in files if name not in whole]
    remember(origin, snapshot, whole, home, damaged)
    return damaged


def remember(
    origin: Origin, snapshot: Snapshot, whole: Iterable[str], home: Path, damaged: Iterable[str] = ()
) -> None:
    stamps = _read(origin, home)
    for name in whole:
        stamps[snapshot.files[name].checksum] = _stamp(origin.folder / name)
    for name in damaged:
        stamps.pop(snapshot.files[name].checksum, None)
    path = _path(origin, home)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format": FORMAT, "model": origin.name, "blobs": stamps})


def _read(origin: Origin, home: Path) -> dict[str, list[int]]:
    """The size and time of each file when it was found whole, by its checksum."""
    stamps = (read_record(_path(origin, home), FORMAT) or {}).get("blobs")
    return stamps if isinstance(stamps, dict) else {}


def _path(origin: Origin, home: Path) -> Path:
    return home / "verified" / f"{digest(origin.folder.parent)}.json"


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
