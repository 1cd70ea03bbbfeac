"""The layout of the standard Hub cache, and of the unfinished downloads that we keep in it."""

import os
import struct
from contextlib import suppress
from pathlib import Path

from launcher.units import MIB

# Holds BLOB, a sparse file, and BLOB.progress, the bytes received of each part. The number is the format.
PARTIAL = "stoker-partial-1"
PART_BYTES = 256 * MIB
PART_PROGRESS = struct.Struct("<Q")


def hub_cache() -> Path:
    """huggingface_hub's rule, without the third of a second that importing it takes."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.abspath(os.path.expandvars(os.path.expanduser(cache))))


def is_hub_offline() -> bool:
    """huggingface_hub's rule."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")


def storage_of(repo: str) -> Path:
    return hub_cache() / f"models--{repo.replace('/', '--')}"


def blob_file(repo: str, blob: str) -> Path:
    return storage_of(repo) / "blobs" / blob


def progress_file(repo: str, blob: str) -> Path:
    return storage_of(repo) / PARTIAL / f"{blob}.progress"


def received_parts(repo: str, blob: str) -> list[int]:
    progress = progress_file(repo, blob)
    with suppress(OSError, struct.error):
        if progress.with_name(blob).exists():
            return [received for (received,) in PART_PROGRESS.iter_unpack(progress.read_bytes())]
    return []


def discard_parts(repo: str, blob: str) -> None:
    progress = progress_file(repo, blob)
    progress.with_name(blob).unlink(missing_ok=True)
    progress.unlink(missing_ok=True)
