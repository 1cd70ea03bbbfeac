"""The standard Hub cache. A snapshot holds links to blobs, which are named after their checksums."""

import os
import re
from pathlib import Path

from launcher.models.origin import RemoteFile, Snapshot
from launcher.stores.download_cache import DownloadCache


def hub_cache() -> Path:
    """The cache's folder, by huggingface_hub's rule. Importing that library takes a third of a second."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.abspath(os.path.expandvars(os.path.expanduser(cache))))


def describe_blob(size: int, blob: str) -> RemoteFile:
    """A blob's name is the SHA-256 of a file in Git LFS, and git's object id of any other."""
    if re.fullmatch(r"[0-9a-f]{64}", blob):
        return RemoteFile(size, blob, "sha256", is_large=True)
    if re.fullmatch(r"[0-9a-f]{40}", blob):
        return RemoteFile(size, blob, "git-blob")
    return RemoteFile(size, blob)  # In a cache without links, a file has only its own name.


class HubCache(DownloadCache):
    def model_folder(self, name: str) -> Path:
        return self.root / f"models--{name.replace('/', '--')}"

    def model_in(self, path: str) -> str | None:
        found = re.search(r"\bmodels--([\w.-]+)", path)
        return found[1].replace("--", "/") if found else None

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
        return describe_blob(file.stat().st_size, file.resolve().name)
