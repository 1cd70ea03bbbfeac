"""Publishing a folder: whole or not at all, with a manifest that says what it is."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.errors import StokerError
from launcher.files import read_record, write_json
from launcher.workspace import exclusive_use, in_use

MANIFEST = "stoker-manifest.json"
FORMAT = 1
DRAFT = ".stoker-draft"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None unless every file is there in full. A link breaks when the Hub cache is cleared."""
    manifest = read_record(folder / MANIFEST, FORMAT)
    try:
        is_whole = manifest and all(
            (folder / name).stat().st_size == size for name, size in manifest["files"].items()
        )
    except (OSError, KeyError):
        return None
    return manifest if is_whole else None


def publish(folder: Path, fill: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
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
            manifest["files"] = {path.name: path.stat().st_size for path in sorted(content.iterdir())}
            _sync(content)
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
    """`out` may be replaced only if it is empty, or holds exactly what we put there."""
    if not os.path.lexists(out):
        return
    manifest = read_record(out / MANIFEST, FORMAT) or {}
    ours = {MANIFEST, *manifest.get("files", ())} if manifest else set()
    if not out.is_dir() or {path.name for path in out.iterdir()} - ours:
        raise StokerError("output-exists", f"{out} holds files that Stoker did not write.")


def _sync(folder: Path) -> None:
    for path in folder.iterdir():
        if not path.is_symlink():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
