"""A cache whose snapshots hold links to blobs, so that revisions share the files that did not change."""

import os
import re
from pathlib import Path

from launcher.models.file_selection import WEIGHT_ENDINGS
from launcher.models.origin import RemoteFile, Snapshot
from launcher.stores.download_cache import DownloadCache

SHA256 = re.compile(r"[0-9a-f]{64}")


def holds_weights(path: str) -> bool:
    return path.lower().endswith((*WEIGHT_ENDINGS, ".gguf"))


class BlobCache(DownloadCache):
    """A blob is named after its file's `checksum`."""

    def content(self, snapshot: Snapshot, path: str) -> Path:
        return self.model_folder(snapshot.name) / "blobs" / snapshot.files[path].checksum

    def link(self, snapshot: Snapshot, path: str) -> None:
        link = self.folder(snapshot) / path
        blob = self.content(snapshot, path)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(os.path.relpath(blob, link.parent))
        except OSError:  # A disk without links, such as exFAT. The Hub's client does the same.
            blob.rename(link)

    def partial_name(self, snapshot: Snapshot, path: str) -> str:
        return snapshot.files[path].checksum

    def describe(self, file: Path) -> RemoteFile:
        blob = self.blob_name(file)
        is_hash = SHA256.fullmatch(blob)
        return RemoteFile(file.stat().st_size, blob, "sha256" if is_hash else None, holds_weights(file.name))

    def blob_name(self, file: Path) -> str:
        """Follow one link only: a blob may itself be a link, to a file that is named in another way."""
        return file.readlink().name if file.is_symlink() else ""
