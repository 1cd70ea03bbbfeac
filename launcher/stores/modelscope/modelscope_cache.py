"""Our downloads from ModelScope, and the files that its own client has fetched. Those are only read."""

import hashlib
import os
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.models.origin import RemoteFile, Snapshot
from launcher.stores.blob_cache import BlobCache
from launcher.stores.download_cache import Foreign
from launcher.stores.names import branch_of

DEFAULT_BRANCH = "master"
OLD_DOT = "___"  # how releases up to 1.37 write a dot in a model's name
THEIR_PATH = re.compile(r"modelscope/(?:hub/)?(?:models/)?([\w.-]+?)(?:/|--)([\w.-]+)")


@dataclass(frozen=True)
class ModelScopeCache(BlobCache):
    """A file of theirs that has the listed hash is linked into our snapshot, in place of a download.

    Without the network, a model that only they have is read where it is.
    """

    theirs: Path

    def find(self, snapshot: Snapshot, path: str) -> Path | None:
        return super().find(snapshot, path) or self._their_copy(snapshot, path)

    def link(self, snapshot: Snapshot, path: str) -> None:
        blob = self.content(snapshot, path)
        if not blob.exists() and (copy := self._their_copy(snapshot, path)):
            blob.parent.mkdir(parents=True, exist_ok=True)
            blob.unlink(missing_ok=True)
            try:
                os.link(copy.resolve(), blob)  # It keeps these bytes when their client replaces the file.
            except OSError:
                blob.symlink_to(copy)
        super().link(snapshot, path)

    def folder(self, snapshot: Snapshot) -> Path:
        return self._folder_of(snapshot.name, snapshot.revision)

    def branch_folder(self, name: str, branch: str) -> Path:
        return self._folder_of(name, self.revision_of(name, branch))

    def snapshot_folders(self, name: str) -> list[Path]:
        return super().snapshot_folders(name) or self._their_folders(name)

    def model_names(self) -> Iterator[str]:
        new = [
            folder.parent.name.replace("--", "/", 1) for folder in self.theirs.glob("models/*--*/snapshots")
        ]
        old = [
            f"{folder.parent.name}/{folder.name.replace(OLD_DOT, '.')}"
            for pattern in ("models/[!.]*/[!.]*/", "hub/models/[!.]*/[!.]*/")
            for folder in self.theirs.glob(pattern)
            if "--" not in folder.parent.name
        ]
        return iter(sorted({*super().model_names(), *new, *old}, key=str.lower))

    def foreign_files(self, name: str, own: Collection[Path]) -> list[Foreign]:
        folders = filter(os.path.isdir, [self._their_snapshots(name).parent, *self._old_folders(name)])
        reason = "ModelScope's own client fetched it"
        return [Foreign(folder, reason, f"rm -r {shlex.quote(str(folder))}") for folder in folders]

    def model_in(self, path: str) -> str | None:
        found = THEIR_PATH.search(path)
        return super().model_in(path) or (found and f"{found[1]}/{found[2].replace(OLD_DOT, '.')}") or None

    def _folder_of(self, name: str, revision: str) -> Path:
        """Our revisions are pins. Theirs are the names of branches, and their old layout has only one."""
        folders = [self._their_snapshots(name) / revision]
        if revision == DEFAULT_BRANCH:
            folders += self._old_folders(name)
        is_pin = branch_of(revision) != revision
        ours = self.model_folder(name) / "snapshots" / revision
        return ours if is_pin else next(filter(os.path.isdir, folders), ours)

    def _their_snapshots(self, name: str) -> Path:
        return self.theirs / "models" / name.replace("/", "--") / "snapshots"

    def _old_folders(self, name: str) -> list[Path]:
        owner, _, model = name.partition("/")
        return [self.theirs / top / owner / model.replace(".", OLD_DOT) for top in ("models", "hub/models")]

    def _their_folders(self, name: str) -> list[Path]:
        return [*self._their_snapshots(name).glob("*/"), *filter(os.path.isdir, self._old_folders(name))]

    def _their_copy(self, snapshot: Snapshot, path: str) -> Path | None:
        asked = self._their_snapshots(snapshot.name) / branch_of(snapshot.revision)
        copies = (folder / path for folder in (asked, *self._old_folders(snapshot.name)))
        return next((copy for copy in copies if _may_be(copy, snapshot.files[path])), None)


def _may_be(copy: Path, file: RemoteFile) -> bool:
    """Whether a file may be the listed one. A large file is hashed later, before its first use."""
    if not os.access(copy, os.R_OK) or not copy.is_file() or copy.stat().st_size != file.size:
        return False
    return file.is_large or hashlib.sha256(copy.read_bytes()).hexdigest() == file.checksum
