"""Writes a prepared folder atomically, with a manifest of its files, and checks it later."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from launcher.errors import StokerError, changed_output, some_of
from launcher.files import read_record, write_json
from launcher.models.origin import Origin
from launcher.process.probe import in_background
from launcher.provisioning.checksums import Crc32, Poll, hash_files, keep_going
from launcher.workspace import exclusive_use, in_use

MANIFEST = "stoker-manifest.json"
FORMAT = 1
DRAFT = ".stoker-draft"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """A folder's manifest, or None unless every file is there in full. Clearing a cache breaks links."""
    manifest = read_record(folder / MANIFEST, FORMAT)
    try:
        is_whole = manifest and all(
            (folder / name).stat().st_size == size for name, size in manifest["files"].items()
        )
    except (OSError, KeyError):
        return None
    return manifest if is_whole else None


def files_in(folder: Path) -> dict[str, Path]:
    """The files at any depth, by the names that a manifest gives them."""
    paths = (path for path in sorted(folder.rglob("*")) if not path.is_dir() and path != folder / MANIFEST)
    return {_name(path, folder): path for path in paths}


def own_files(folder: Path) -> list[Path]:
    return [path for path in files_in(folder).values() if not path.is_symlink()]


def written_since(folder: Path) -> list[Path]:
    """The files that are newer than the manifest's last check."""
    checked = (folder / MANIFEST).stat().st_mtime_ns
    return [path for path in own_files(folder) if path.stat().st_mtime_ns > checked]


def find_damaged(folder: Path, files: Iterable[Path], poll: Poll = keep_going) -> list[str]:
    """Those of `files` that have the wrong checksum. With a manifest without checksums, all of them."""
    manifest = read_record(folder / MANIFEST, FORMAT) or {}
    listed = (path for path in files if _name(path, folder) in manifest.get("files", ()))
    found = _checksums(folder, listed, poll)
    damaged = [name for name, checksum in found.items() if manifest.get("crc32", {}).get(name) != checksum]
    if found and not damaged:
        with suppress(OSError):
            (folder / MANIFEST).touch()
    return damaged


def discard(folder: Path) -> None:
    """Mark a copy as invalid. Its files stay until they are replaced: a server may be reading them."""
    (folder / MANIFEST).unlink(missing_ok=True)


def copies_of(origin: Origin, home: Path) -> Iterator[Path]:
    """The prepared copies that were made from a download, as the model or as an adapter's base."""
    for path in home.glob(f"prepared/*/{MANIFEST}"):
        manifest = read_record(path, FORMAT) or {}
        adapter = manifest.get("adapter") or {}
        is_model = (manifest.get("model"), manifest.get("revision")) == (origin.name, origin.revision)
        is_base = (adapter.get("base"), adapter.get("base_revision")) == (origin.location, origin.revision)
        if is_model or is_base:
            yield path.parent


def publish(folder: Path, fill: Callable[[Path], dict[str, Any]], poll: Poll = keep_going) -> dict[str, Any]:
    """Fill a draft beside `folder`, then rename it into place. The caller holds the folder's lock."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(folder.parent)
    draft = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}{DRAFT}")
    draft.mkdir()
    try:
        with in_use(draft):
            content = draft / "model"
            content.mkdir()
            manifest = {"format": FORMAT, **fill(content)}
            manifest["files"] = {name: path.stat().st_size for name, path in files_in(content).items()}
            synced = in_background(partial(_sync, content))
            manifest["crc32"] = _checksums(content, own_files(content), poll)
            synced.result()
            write_json(content / MANIFEST, manifest)
            if folder.exists():
                folder.rename(draft / "replaced")
            content.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return manifest


def remove_abandoned_drafts(parent: Path) -> None:
    """Remove what killed runs left. A live draft is marked as in use before anything is put in it."""
    for draft in parent.glob(f".*{DRAFT}"):
        try:
            with exclusive_use(draft) as abandoned:
                if abandoned and any(draft.iterdir()):
                    shutil.rmtree(draft, ignore_errors=True)
        except OSError:
            continue


def require_ours(out: Path) -> None:
    """Refuse unless `out` is empty, or has only names that we wrote there."""
    if not os.path.lexists(out):
        return
    manifest = read_record(out / MANIFEST, FORMAT) or {}
    ours = {MANIFEST, *manifest.get("files", ())} if manifest else set()
    ours |= {parent.as_posix() for name in ours for parent in Path(name).parents}
    if not out.is_dir():
        raise StokerError("output-exists", f"{out} exists, and is not a folder.")
    if theirs := [name for path in sorted(out.rglob("*")) if (name := _name(path, out)) not in ours]:
        raise StokerError("output-exists", f"{out} holds files that Stoker did not write: {some_of(theirs)}.")


def require_unchanged(out: Path, poll: Poll) -> None:
    """Refuse if a file in `out` is not as we wrote it. This reads them all: a copy can keep size and date."""
    require_ours(out)
    manifest = read_record(out / MANIFEST, FORMAT)
    if not manifest:
        return
    sizes = manifest.get("files", {})
    present = [out / name for name in sizes if os.path.lexists(out / name)]
    same_size = [path for path in own_files(out) if path.stat().st_size == sizes[_name(path, out)]]
    if "crc32" in manifest:
        found = _checksums(out, same_size, poll)
        unchanged = {out / name for name in found if found[name] == manifest["crc32"].get(name)}
    else:  # The first manifests have no checksums. The kernel sets ctime, so no copy can keep it.
        written = (out / MANIFEST).stat().st_ctime_ns
        unchanged = {path for path in same_size if path.stat().st_ctime_ns <= written}
    if changed := [_name(path, out) for path in present if path not in unchanged]:
        raise changed_output(out, changed)


def stamps(folder: Path) -> dict[str, int]:
    """The time of each file's last change."""
    return {name: path.lstat().st_ctime_ns for name, path in files_in(folder).items()}


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _checksums(folder: Path, files: Iterable[Path], poll: Poll) -> dict[str, str]:
    found = hash_files({path: Crc32() for path in files}, poll)
    return {_name(path, folder): checksum for path, checksum in found.items()}


def _sync(folder: Path) -> None:
    for path in own_files(folder):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
