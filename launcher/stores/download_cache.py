"""Where a remote store's downloads lie on the disk, finished and unfinished."""

import os
import re
import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote, unquote

from launcher.errors import usage_error
from launcher.files import digest, write_atomically
from launcher.models.origin import RemoteFile, Snapshot
from launcher.stores.disk_files import files_under
from launcher.units import MIB

UNFINISHED = "stoker-partial-1"  # the folder of a model's partial files; the number is their format
LONGEST_NAME = 255  # bytes, of a folder on the usual file systems
PART_BYTES = 256 * MIB
PART_PROGRESS = struct.Struct("<Q")

Stamps = Mapping[str, list[int]]  # the `stamp_of` some files, by their checksums


@dataclass(frozen=True)
class PartialFile:
    """An unfinished download: a sparse file, and beside it the bytes received of each of its parts."""

    path: Path

    @property
    def progress_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.progress")

    def received_parts(self) -> list[int]:
        with suppress(OSError, struct.error):
            if self.path.exists():
                return [count for (count,) in PART_PROGRESS.iter_unpack(self.progress_path.read_bytes())]
        return []

    def received_bytes(self) -> int:
        return sum(self.received_parts())

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self.progress_path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Foreign:
    """Files of a model that are not Stoker's to remove."""

    path: Path
    reason: str
    command: str | None = None  # that would remove them

    @property
    def advice(self) -> str:
        return f"To remove it, run: {self.command}" if self.command else "Remove it yourself, if you wish."


@dataclass(frozen=True)
class DownloadCache:
    """Each model has a folder with snapshots/REVISION/PATH, and refs/BRANCH, which holds a revision.

    A store that shares its cache with another program overrides what differs.
    """

    root: Path
    is_ours: ClassVar[bool] = True  # False if other programs download into it too

    def model_folder(self, name: str) -> Path:
        """Letters beyond ASCII are not escaped, which would make them three times as long."""
        escaped = "".join(quote(letter, safe="") if letter.isascii() else letter for letter in name)
        folder = f"model={escaped}"
        if len(os.fsencode(folder)) > LONGEST_NAME:
            message = f"The address {name} is too long to be the name of its folder in the cache."
            raise usage_error(message, "Copy the model to a shorter address, or to a folder on this machine.")
        return self.root / folder

    def model_in(self, path: str) -> str | None:
        """The name of the model whose folder is part of this path, which may be another machine's."""
        found = re.search(r"model=([^/]+)", path)
        return unquote(found[1]) if found else None

    def content(self, snapshot: Snapshot, path: str) -> Path:
        """Where a file's bytes go once they are verified."""
        return self.folder(snapshot) / path

    def link(self, snapshot: Snapshot, path: str) -> None:
        """Make a file's `content` appear in the snapshot's folder. In this layout it is there already."""

    def note_arrival(self, snapshot: Snapshot, path: str, arrived: Path) -> None:
        """Record that Stoker fetched a file, which is about to become its `content`. Here it fetches all."""

    def own_files(self, name: str, verified: Stamps) -> list[Path]:
        """The model's files and links that Stoker wrote. `verified` has those that it has hashed."""
        return files_under(self.model_folder(name))

    def foreign_files(self, name: str, own: Collection[Path]) -> list[Foreign]:
        """Where the model has files besides those of `own_files`."""
        return []

    def partial_name(self, snapshot: Snapshot, path: str) -> str:
        return digest(snapshot.revision, path)

    def describe(self, file: Path) -> RemoteFile:
        """What is known of a downloaded file without the network."""
        return RemoteFile(file.stat().st_size)

    def lock_file(self, name: str) -> Path:
        """It lies in the cache, which machines with different homes may share."""
        return self.root / ".locks" / self.model_folder(name).name / "stoker"

    def folder(self, snapshot: Snapshot) -> Path:
        return self.model_folder(snapshot.name) / "snapshots" / snapshot.revision

    def find(self, snapshot: Snapshot, path: str) -> Path | None:
        """The file, if it has been downloaded, perhaps for another revision."""
        places = (self.folder(snapshot) / path, self.content(snapshot, path))
        return next(filter(Path.is_file, places), None)

    def unfinished_folder(self, name: str) -> Path:
        return self.model_folder(name) / UNFINISHED

    def partial(self, snapshot: Snapshot, path: str) -> PartialFile:
        return PartialFile(self.unfinished_folder(snapshot.name) / self.partial_name(snapshot, path))

    def bytes_left(self, snapshot: Snapshot, path: str) -> int:
        received = self.partial(snapshot, path).received_bytes()  # First: it may finish meanwhile.
        return 0 if self.find(snapshot, path) else snapshot.files[path].size - received

    def model_names(self) -> Iterator[str]:
        folders = sorted((folder.name for folder in self.root.glob("*")), key=str.lower)
        return filter(None, map(self.model_in, folders))

    def branch_file(self, name: str, branch: str) -> Path:
        return self.model_folder(name) / "refs" / branch

    def revision_of(self, name: str, branch: str) -> str:
        """What the branch stood for at its last download. An unknown branch is taken for a revision."""
        file = self.branch_file(name, branch)
        return file.read_text().strip() if os.path.isfile(file) else branch

    def branch_folder(self, name: str, branch: str) -> Path:
        return self.model_folder(name) / "snapshots" / self.revision_of(name, branch)

    def downloaded_files(self, folder: Path) -> dict[str, RemoteFile]:
        """The files in a snapshot's folder. Other programs keep unfinished ones in hidden subfolders."""
        paths = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
        finished = (path for path in paths if not any(part.startswith(".") for part in path.parent.parts))
        return {str(path): self.describe(folder / path) for path in finished}

    def snapshot_folders(self, name: str) -> list[Path]:
        return list(self.model_folder(name).glob("snapshots/*/"))

    def record_branch(self, snapshot: Snapshot) -> None:
        with suppress(OSError):  # A read-only cache serves without it.
            if self.revision_of(snapshot.name, snapshot.branch) != snapshot.revision:
                file = self.branch_file(snapshot.name, snapshot.branch)
                file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(file, snapshot.revision)
