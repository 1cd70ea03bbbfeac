"""A model's files on the Hub, read in ranges; or in the Hub cache, when there is no network."""

import io
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import huggingface_hub as hub

from launcher.errors import StokerError
from launcher.files import digest
from launcher.models.model import HubFile, Origin
from launcher.models.selection import WEIGHT_ENDINGS
from launcher.models.source import HEADER_LIMIT, Source
from launcher.process.probe import in_background
from launcher.stores.huggingface.hub_cache import blob_file, is_hub_offline, received_parts, storage_of
from launcher.stores.huggingface.hub_requests import TIMEOUT, hub_errors, request_file, with_retries
from launcher.units import KIB

TIMEOUT_WHEN_CACHED = 3
READ_AHEAD = 32 * KIB
# What reading a snapshot can end in, if only some of its files were downloaded.
SIGNS_OF_A_PART = ("weights-missing", "weights-corrupt", "tokenizer-broken", "model-not-found")

T = TypeVar("T")


class HubSource(Source):
    is_folder = False

    def __init__(
        self, text: str, repo: str, revision: str, commit: str, files: Mapping[str, HubFile]
    ) -> None:
        sizes = {name: file.size for name, file in files.items()}
        super().__init__(text, repo, storage_of(repo) / "snapshots" / commit, sizes)
        self.revision = revision
        self.commit = commit
        self.files = files
        self._changed: list[str] = []
        self._distrusted: list[str] = []

    def is_on_disk(self, name: str) -> bool:
        return name not in self._distrusted and self._cached(name) is not None

    def open(self, name: str) -> BinaryIO:
        if name not in self._distrusted and (path := self._cached(name)):
            return open(path, "rb")
        return io.BufferedReader(_RemoteFile(self.name, name, self.commit, self.sizes[name]), READ_AHEAD)

    def damaged(self, what: str, cause: str = "weights-corrupt") -> StokerError:
        return StokerError(
            cause, f"{self.name}: {what}.", "Try another --revision, or another copy of the model."
        )

    def distrust_cache(self, error: StokerError) -> bool:
        """Read from the Hub the cached files that may have caused the error. False if there are none."""
        for name, file in self.files.items():
            if not (path := self._cached(name)) or not file.has_hash:
                continue
            if file.size <= HEADER_LIMIT:
                (found := file.new_hash()).update(path.read_bytes())
                self._changed += [name] if found.hexdigest() != file.blob else []
            elif error.cause == "weights-corrupt":  # Too large to hash for a plan. The start will.
                self._distrusted.append(name)
        self._distrusted += self._changed
        return bool(self._distrusted)

    def origin(self, files: Mapping[str, str]) -> Origin:
        missing = tuple(name for name in files.values() if not (self.folder / name).exists())
        absent = [self.files[name] for name in missing if not self._cached(name)]
        origin = Origin(
            self.reference, self.name, self.folder, files, digest(self.commit, self.folder, files)
        )
        return replace(
            origin,
            repo=self.name,
            revision=self.revision,
            commit=self.commit,
            missing=missing,
            download_bytes=sum(file.size - sum(received_parts(self.name, file.blob)) for file in absent),
            with_byte_order_mark=self._with_byte_order_mark(files),
            hub_files={name: self.files[name] for name in files.values()},
            damaged=tuple(name for name in self._changed if name in files.values()),
        )

    def _cached(self, name: str) -> Path | None:
        # A new commit usually shares its large files with the one before.
        places = (self.folder / name, blob_file(self.name, self.files[name].blob))
        return next((path for path in places if path.is_file()), None)


def read_repo(text: str, repo: str, revision: str | None, offline: bool, read: Callable[[Source], T]) -> T:
    """What `read` makes of the repository. A whole copy in the cache stands in for a slow or absent Hub."""
    revision = revision or "main"
    cached = _from_cache(text, repo, revision)
    is_offline = offline or is_hub_offline()

    def listing(seconds: float) -> HubSource:
        return in_background(partial(_from_hub, text, repo, revision)).result(seconds)

    listed, lacking = None, f"{repo} is not in the Hub cache"
    if cached and not is_offline:
        with suppress(Exception):  # Whatever is wrong with the Hub, the cache may do.
            listed = listing(TIMEOUT_WHEN_CACHED)
    if cached and not listed:
        try:
            return read(cached)
        except StokerError as error:
            if error.cause not in SIGNS_OF_A_PART:
                raise
            lacking = f"The Hub cache has no whole copy ({error.message.rstrip('.')})"
    if is_offline:
        fix = f"Run `serve prepare {repo}` once without --offline and HF_HUB_OFFLINE."
        raise StokerError("hub-unreachable", f"{lacking}, and the network is off.", fix)
    with hub_errors(repo, revision):
        listed = listed or with_retries(partial(listing, TIMEOUT))
    try:
        return read(listed)
    except StokerError as error:
        if error.scope != "model" or not listed.distrust_cache(error):
            raise
    return read(listed)


def _from_cache(text: str, repo: str, revision: str) -> HubSource | None:
    ref = storage_of(repo) / "refs" / revision
    commit = ref.read_text().strip() if os.path.isfile(ref) else revision
    snapshot = storage_of(repo) / "snapshots" / commit
    files = {
        str(path.relative_to(snapshot)): HubFile(path.stat().st_size, path.resolve().name)
        for path in snapshot.rglob("*")
        if path.is_file()
    }
    has_weights = any(name.endswith((*WEIGHT_ENDINGS, ".gguf")) for name in files)
    return HubSource(text, repo, revision, commit, files) if has_weights else None


def _from_hub(text: str, repo: str, revision: str) -> HubSource:
    api = hub.HfApi()
    commit = str(api.model_info(repo, revision=revision, expand=["sha"], timeout=TIMEOUT).sha)
    # By name, since some mirrors list a commit only in part, or not at all.
    # If the branch moves between the two requests, the download's hash check notices.
    files = {
        entry.path: HubFile(entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
        for entry in api.list_repo_tree(repo, revision=revision, recursive=True)
        if isinstance(entry, hub.RepoFile)
    }
    # All of these become paths in the cache.
    for path in (commit, *files, *(file.blob for file in files.values())):
        if not path or path.startswith("/") or ".." in path.split("/"):
            raise ValueError(f"its list of files holds the path {path!r}")
    return HubSource(text, repo, revision, commit, files)


class _RemoteFile(io.RawIOBase):
    def __init__(self, repo: str, name: str, commit: str, length: int) -> None:
        self._repo, self._name, self._commit, self._length = repo, name, commit, length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._take(self._length)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, amount: int) -> bytes:
        if not (part := range(self._position, min(self._position + amount, self._length))):
            return b""
        with hub_errors(self._repo, self._commit):
            data = with_retries(partial(self._fetch, part))
        self._position += len(data)
        return data

    def _fetch(self, part: range) -> bytes:
        data = bytearray()
        with request_file(self._repo, self._commit, self._name, part) as reply:
            # Of a whole file, only the start is worth taking.
            skip = 0 if reply.status_code == 206 else part.start
            if skip > 8 * READ_AHEAD:
                raise StokerError("no-ranges", "The Hub does not send parts of files.")
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) >= skip + len(part) and reply.status_code != 206:
                    break
        return bytes(data[skip : skip + len(part)])
