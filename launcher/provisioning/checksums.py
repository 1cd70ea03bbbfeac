"""Hashing large files, several at once."""

import hashlib
import threading
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.units import MIB

FILES_AT_ONCE = 8

Poll = Callable[[], None]  # called between chunks; it raises to stop the work


def keep_going() -> None:
    pass


class Crc32:
    """CRC-32, which shows accidental damage at three times the speed of SHA-256."""

    _value = 0

    def update(self, data: bytes, /) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


def hash_files(hashes: Mapping[Path, "Crc32 | hashlib._Hash"], poll: Poll = keep_going) -> dict[Path, str]:
    interrupted = threading.Event()

    def hash_file(path: Path) -> str:
        with open(path, "rb", buffering=0) as file:
            while not interrupted.is_set() and (chunk := file.read(MIB)):
                poll()
                hashes[path].update(chunk)
        return hashes[path].hexdigest()

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        try:
            return dict(zip(hashes, pool.map(hash_file, hashes), strict=True))
        finally:
            interrupted.set()
