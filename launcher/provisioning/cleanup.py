"""What Stoker keeps under STOKER_HOME and has left unfinished in the Hub cache, and removing that."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.backend.installs import RECORD
from launcher.files import folder_size
from launcher.planning import past_starts
from launcher.provisioning.publishing import MANIFEST, remove_abandoned_drafts
from launcher.stores.huggingface.hub_cache import PARTIAL, hub_cache
from launcher.workspace import exclusive_use

KINDS = {
    "prepared/[!.]*": "model",
    "engines/*": "engine",
    "builds/*/": "kernels",
    "packages": "downloads",
    past_starts.FOLDER: "lessons",
}
UNFINISHED = "partial"


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    bytes: int
    in_use: bool

    @property
    def name(self) -> str:
        return self.path.parent.name.removeprefix("models--") if self.kind == UNFINISHED else self.path.name


def list_entries(home: Path) -> Iterator[Entry]:
    places = [(kind, home.glob(pattern)) for pattern, kind in KINDS.items()]
    for kind, folders in [*places, (UNFINISHED, hub_cache().glob(f"models--*/{PARTIAL}"))]:
        for folder in filter(Path.is_dir, sorted(folders)):
            with suppress(FileNotFoundError):
                with exclusive_use(folder) as unused:
                    pass
                yield Entry(kind, folder, folder_size(folder), not unused)


def remove_packages(home: Path) -> None:
    with suppress(FileNotFoundError):
        remove(Entry("downloads", home / "packages", 0, False))


def remove(entry: Entry) -> bool:
    with exclusive_use(entry.path) as unused:
        if unused:
            for record in (RECORD, MANIFEST):  # First, so that a half-removed folder is never used.
                (entry.path / record).unlink(missing_ok=True)
            shutil.rmtree(entry.path)
            remove_abandoned_drafts(entry.path.parent)
    return unused
