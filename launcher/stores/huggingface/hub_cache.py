"""The standard Hub cache. A snapshot holds links to blobs, which are named after their checksums."""

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from launcher.files import read_record, write_record
from launcher.models.origin import RemoteFile, Snapshot
from launcher.stores.blob_cache import SHA256, BlobCache
from launcher.stores.disk_files import files_under, link_target, stamp_of
from launcher.stores.download_cache import Foreign, Stamps

FORMAT = 1  # of receipts
NOTES = ("refs", ".no_exist")  # These folders name branches and absent files, and hold nothing of a model.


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
    """Other programs download into it too, so Stoker keeps a receipt for each blob that it fetched."""

    is_ours = False

    def model_folder(self, name: str) -> Path:
        return self.root / f"models--{name.replace('/', '--')}"

    def model_in(self, path: str) -> str | None:
        found = re.search(r"\bmodels--([\w.-]+)", path)
        return found[1].replace("--", "/") if found else None

    def describe(self, file: Path) -> RemoteFile:
        return describe_blob(file.stat().st_size, self.blob_name(file))

    def note_arrival(self, snapshot: Snapshot, path: str, arrived: Path) -> None:
        blob = self.content(snapshot, path)
        receipt = self._receipts(snapshot.name) / blob.name
        repairs_foreign_blob = blob.exists() and not (read_record(receipt, FORMAT) or {}).get("stamp")
        write_record(receipt, FORMAT, {"stamp": None if repairs_foreign_blob else stamp_of(arrived)})

    def own_files(self, name: str, verified: Stamps) -> list[Path]:
        folder = self.model_folder(name)
        if folder.is_symlink():
            return []
        stamps = self._fetched(name, verified)
        blobs = [blob for blob in files_under(folder / "blobs") if _has_stamp(blob, [stamps.get(blob.name)])]
        entries = [
            entry
            for entry in files_under(folder / "snapshots")
            # On a disk without links, the blob itself lies in the snapshot.
            if link_target(entry) in blobs or _has_stamp(entry, list(stamps.values()))
        ]
        own = [*entries, *blobs, *files_under(self.unfinished_folder(name))]
        if own and not self.foreign_files(name, own):
            return own + [file for each in NOTES for file in files_under(folder / each)]
        # The Hub's client calls a cache damaged if a branch has no snapshot.
        for branch in files_under(folder / "refs"):
            files = files_under(folder / "snapshots" / branch.read_text(errors="replace").strip())
            if files and set(files) <= set(own):
                own.append(branch)
        return own

    def foreign_files(self, name: str, own: Collection[Path]) -> list[Foreign]:
        folder = self.model_folder(name)
        notes = [folder / each for each in NOTES]
        files = [path for path in files_under(folder) if not any(map(path.is_relative_to, notes))]
        if folder.is_symlink() or set(files) <= set(own):
            return []
        command = f"hf cache rm {shlex.quote(f'model/{name}')}"
        return [Foreign(folder, "it has files that another program fetched, or that were edited", command)]

    def _receipts(self, name: str) -> Path:
        """They lie beside the locks, where the Hub's client does not take them for damage."""
        return self.lock_file(name).with_name("stoker-receipts")

    def _fetched(self, name: str, verified: Stamps) -> Stamps:
        """The stamps of the blobs that Stoker fetched."""
        receipts = {file: read_record(file, FORMAT) or {} for file in files_under(self._receipts(name))}
        stamps = {file.name: receipt["stamp"] for file, receipt in receipts.items() if receipt.get("stamp")}
        without_receipts = {
            blob: verified[blob] for blob in self._from_earlier_releases(name) if blob in verified
        }
        return without_receipts | stamps

    def _from_earlier_releases(self, name: str) -> list[str]:
        """The blobs that arrived during the downloads of a release that wrote no receipts.

        The first download made our lock. The end of the last one changed the model's folder, by removing that
        of the partial files. The Hub's client leaves a lock of its own for each blob that it fetches.
        """
        lock = self.lock_file(name)
        folder = self.model_folder(name)
        if not (lock.exists() and folder.exists()):
            return []
        first = lock.stat().st_mtime_ns
        receipts = files_under(self._receipts(name))
        last = min(path.lstat().st_mtime_ns for path in (folder, *receipts))
        return [
            blob.name
            for blob in files_under(folder / "blobs")
            if first <= blob.lstat().st_mtime_ns <= last
            and not lock.with_name(f"{blob.name}.lock").exists()
            and not (self._receipts(name) / blob.name).exists()
        ]


def _has_stamp(path: Path, stamps: Collection[object]) -> bool:
    return not path.is_symlink() and stamp_of(path) in stamps
