"""Verifies downloaded files against their checksums. A record of each saves hashing it at every start."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from launcher.files import digest, read_record, write_record
from launcher.models.origin import Origin, RemoteFile, Snapshot
from launcher.provisioning.checksums import Crc32, hash_files
from launcher.stores.disk_files import stamp_of
from launcher.stores.table import store_of
from launcher.units import size
from launcher.workspace import Workspace

FORMAT = 1


@dataclass(frozen=True)
class _Record:
    """What is known of one model's files, by their checksums."""

    stamps: dict[str, list[int]]  # the size and time of each when it was found whole
    crc32: dict[str, str]  # of those that the store lists without a hash, taken after they arrived


def find_damaged(origin: Origin, snapshot: Snapshot, workspace: Workspace, every_file: bool) -> list[str]:
    """The names of the downloaded files that have the wrong checksum.

    Without `every_file`, it hashes only those that the plan found damaged, and large ones
    that another program fetched or that have changed since they were last hashed.
    """
    home = workspace.settings.home
    record = _read(_path(origin, home))
    files = {}
    for name, file in snapshot.files.items():
        path = origin.folder / name
        if not file.checksum or not path.exists():
            continue
        is_unverified = file.is_large and record.stamps.get(file.checksum) != stamp_of(path)
        is_new = not file.algorithm and file.checksum not in record.crc32
        if every_file or is_unverified or is_new or name in origin.damaged:
            files[name] = file
    if not files:
        return []
    title = f"Checking {origin.name}"
    if all(file.algorithm for file in files.values()):
        title += f" against {store_of(snapshot).title}'s hashes"
    total = size(sum(file.size for file in files.values()))
    with workspace.reporter.stage("verify", f"{title} ({total})"):
        hashes = {origin.folder / name: _new_hash(file) for name, file in files.items()}
        found = hash_files(hashes, workspace.raise_if_cancelled)
    damaged = []
    for name, file in files.items():
        actual = found[origin.folder / name]
        expected = file.checksum if file.algorithm else record.crc32.setdefault(file.checksum, actual)
        if actual == expected:
            record.stamps[file.checksum] = stamp_of(origin.folder / name)
        else:
            record.stamps.pop(file.checksum, None)
            damaged.append(name)
    _write(origin, home, record)
    return damaged


def remember(origin: Origin, snapshot: Snapshot, arrived: Iterable[str], home: Path) -> None:
    """Note the files that were checked as they arrived."""
    record = _read(_path(origin, home))
    for name in arrived:
        checksum = snapshot.files[name].checksum
        record.stamps[checksum] = stamp_of(origin.folder / name)
        record.crc32.pop(checksum, None)
    _write(origin, home, record)


def record_path(snapshots: Path, home: Path) -> Path:
    """The record of the model that has this folder of snapshots."""
    return home / "verified" / f"{digest(snapshots)}.json"


def stamps_in(record: Path) -> dict[str, list[int]]:
    return _read(record).stamps


def _new_hash(file: RemoteFile) -> "Crc32 | hashlib._Hash":
    return file.new_hash() if file.algorithm else Crc32()


def _read(path: Path) -> _Record:
    stored = read_record(path, FORMAT) or {}
    tables = {key: value for key, value in stored.items() if isinstance(value, dict)}
    return _Record(tables.get("blobs", {}), tables.get("crc32", {}))


def _write(origin: Origin, home: Path, record: _Record) -> None:
    path = _path(origin, home)
    write_record(path, FORMAT, {"model": origin.name, "blobs": record.stamps, "crc32": record.crc32})


def _path(origin: Origin, home: Path) -> Path:
    return record_path(origin.folder.parent, home)
