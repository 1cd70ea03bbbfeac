"""The files of a remote model: read from the cache where they are downloaded, and otherwise in ranges."""

import functools
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, BinaryIO

from launcher.errors import StokerError
from launcher.files import digest
from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.models.origin import Origin, Snapshot
from launcher.stores.download_cache import DownloadCache
from launcher.stores.store_client import StoreClient
from launcher.units import KIB

READ_AHEAD = 32 * KIB
MOST_SKIPPED = 8 * READ_AHEAD  # to reach a range, in a reply that holds the whole file


class RemoteFiles(ModelFiles):
    is_local = False

    def __init__(
        self, reference: str, snapshot: Snapshot, cache: DownloadCache, connect: Callable[[], StoreClient]
    ) -> None:
        sizes = {name: file.size for name, file in snapshot.files.items()}
        super().__init__(reference, snapshot.name, cache.folder(snapshot), sizes)
        self.fix_for_damage = "Try another --revision, or another copy of the model."
        self._snapshot = snapshot
        self._cache = cache
        self._connect = functools.cache(connect)  # A new client may have to ask for credentials again.
        self._changed: list[str] = []  # cached files that the start must check
        self._distrusted: list[str] = []  # those, and large ones that it checks anyway

    def is_on_disk(self, name: str) -> bool:
        return name not in self._distrusted and self._cache.find(self._snapshot, name) is not None

    def open(self, name: str) -> BinaryIO:
        cached = self._cache.find(self._snapshot, name)
        if cached and name not in self._distrusted:
            return open(cached, "rb")
        return io.BufferedReader(_RangedFile(self._connect(), self._snapshot, name), READ_AHEAD)

    def distrust_cache(self, error: StokerError) -> bool:
        """Read from the store the cached files that may have caused the error. False if there are none."""
        for name, file in self._snapshot.files.items():
            cached = self._cache.find(self._snapshot, name)
            if not cached or not file.checksum:
                continue
            if not file.algorithm:  # Only the start knows what it was like when it arrived.
                self._changed.append(name)
            elif file.size <= HEADER_LIMIT:
                found = file.new_hash()
                found.update(cached.read_bytes())
                if found.hexdigest() != file.checksum:
                    self._changed.append(name)
            elif error.cause == "weights-corrupt":  # Too large to hash for a plan. The start will.
                self._distrusted.append(name)
        self._distrusted += self._changed
        return bool(self._distrusted)

    def origin(self, files: Mapping[str, str]) -> Origin:
        needed = {name: self._snapshot.files[name] for name in files.values()}
        missing = tuple(name for name in files.values() if not (self.folder / name).exists())
        return Origin(
            self.reference,
            self.name,
            self.folder,
            files,
            identity=digest(self._snapshot.revision, self.folder, files),
            with_byte_order_mark=self._with_byte_order_mark(files),
            snapshot=replace(self._snapshot, files=needed),
            missing=missing,
            damaged=tuple(name for name in self._changed if name in needed),
            download_bytes=sum(self._cache.bytes_left(self._snapshot, name) for name in missing),
        )


class _RangedFile(io.RawIOBase):
    """A seekable file, whose every read is one request for a range."""

    def __init__(self, client: StoreClient, snapshot: Snapshot, name: str) -> None:
        self._client = client
        self._read_range = functools.partial(client.read_range, snapshot, name)
        self._length = snapshot.files[name].size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(self._length) or b""

    def readinto(self, buffer: Any) -> int:
        span = range(self._position, min(self._position + len(buffer), self._length))
        if not span:
            return 0
        data = self._client.with_retries(functools.partial(self._fetch, span))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, span: range) -> bytes:
        data = bytearray()
        with self._read_range(span) as reply:
            skip = span.start if reply.is_whole_file else 0
            if skip > MOST_SKIPPED:
                raise StokerError("no-ranges", f"{self._client.capital_title} does not send parts of files.")
            for chunk in reply.chunks:
                data += chunk
                if reply.is_whole_file and len(data) >= span.stop:
                    break
        return bytes(data[skip : skip + len(span)])
