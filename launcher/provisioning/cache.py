"""What Stoker keeps under STOKER_HOME, and removing what is not in use."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.backend.installs import RECORD
from launcher.files import folder_size
from launcher.provisioning.store import MANIFEST, remove_abandoned_drafts
from launcher.workspace import exclusive_use

KINDS = {"prepared/[!.]*": "model", "engines/*": "engine", "builds/*/": "kernels", "packages": "downloads"}


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    bytes: int
    in_use: bool


def list_entries(home: Path) -> Iterator[Entry]:
    for pattern, kind in KINDS.items():
        for folder in filter(Path.is_dir, sorted(home.glob(pattern))):
            with suppress(FileNotFoundError):
                with exclusive_use(folder) as unused:
                    pass
                yield Entry(kind, folder, folder_size(folder), not unused)


def remove(entry: Entry) -> bool:
    with exclusive_use(entry.path) as unused:
        if unused:
            for record in (RECORD, MANIFEST):  # First, so that a half-removed folder is never used.
                (entry.path / record).unlink(missing_ok=True)
            shutil.rmtree(entry.path)
            remove_abandoned_drafts(entry.path.parent)
    return unused
