"""Which files in the Hub cache have the Hub's hash. A record of each saves hashing it at every start."""

from collections.abc import Iterable
from pathlib import Path

from launcher.files import digest, read_record, write_json
from launcher.models.model import Origin
from launcher.provisioning.checksums import hash_files
from launcher.units import size
from launcher.workspace import Workspace

FORMAT = 1


def unverified(origin: Origin, home: Path) -> list[str]:
    """Large files that another program fetched, or that changed since. People edit small ones on purpose."""
    known = _read(origin, home)
    return [
        name
        for name, file in origin.hub_files.items()
        if file.is_large
        and (origin.folder / name).exists()
        and known.get(file.blob) != _stamp(origin.folder / name)
    ]


def find_damaged(origin: Origin, names: Iterable[str], workspace: Workspace) -> list[str]:
    present = (name for name in names if (origin.folder / name).exists())
    files = {name: origin.hub_files[name] for name in present if origin.hub_files[name].has_hash}
    if not files:
        return []
    title = f"Checking {origin.name} against the Hub's hashes ({size(sum(f.size for f in files.values()))})"
    with workspace.reporter.stage("verify", title):
        hashes = {origin.folder / name: file.new_hash() for name, file in files.items()}
        found = hash_files(hashes, workspace.raise_if_cancelled)
    whole = [name for name, file in files.items() if found[origin.folder / name] == file.blob]
    damaged = [name for name in files if name not in whole]
    remember(origin, whole, workspace.settings.home, damaged)
    return damaged


def remember(origin: Origin, whole: Iterable[str], home: Path, damaged: Iterable[str] = ()) -> None:
    stamps = _read(origin, home) | {
        origin.hub_files[name].blob: _stamp(origin.folder / name) for name in whole
    }
    for name in damaged:
        stamps.pop(origin.hub_files[name].blob, None)
    path = _path(origin, home)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format": FORMAT, "model": origin.name, "blobs": stamps})


def _read(origin: Origin, home: Path) -> dict[str, list[int]]:
    stamps = (read_record(_path(origin, home), FORMAT) or {}).get("blobs")
    return stamps if isinstance(stamps, dict) else {}


def _path(origin: Origin, home: Path) -> Path:
    return home / "verified" / f"{digest(origin.folder.parent)}.json"


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
