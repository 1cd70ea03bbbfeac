"""The standard Hub cache. A snapshot holds links to blobs, which are named after their checksums."""

import os
import re
from pathlib import Path

from launcher.models.origin import RemoteFile
from launcher.stores.blob_cache import SHA256, BlobCache


def hub_cache() -> Path:
    """The cache's folder, by huggingface_hub's rule. Importing that library takes a third of a second."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.abspath(os.path.expandvars(os.path.expanduser(cache))))


def describe_blob(size: int, blob: str) -> RemoteFile:
    """A blob's name is the SHA-256 of a file in Git LFS, and git's object id of any other."""
    if SHA256.fullmatch(blob):
        return RemoteFile(size, blob, "sha256", is_large=True)
    if re.fullmatch(r"[0-9a-f]{40}", blob):
        return RemoteFile(size, blob, "git-blob")
    return RemoteFile(size, blob)  # A cache without links does not know the checksum.


class HubCache(BlobCache):
    is_ours = False

    def model_folder(self, name: str) -> Path:
        return self.root / f"models--{name.replace('/', '--')}"

    def model_in(self, path: str) -> str | None:
        found = re.search(r"\bmodels--([\w.-]+)", path)
        return found[1].replace("--", "/") if found else None

    def describe(self, file: Path) -> RemoteFile:
        return describe_blob(file.stat().st_size, self.blob_name(file))
