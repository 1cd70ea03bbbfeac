"""A log of bounded size: writing it, and reading it while it is written."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from launcher.units import MIB
from launcher.workspace import in_use, older_part

LARGEST_PART = 16 * MIB
LOG_VARIABLE = "STOKER_DETACHED_LOG"  # names the log that a server's stderr already goes to
STDERR = 2


class LogWriter:
    """Writes a log, and rotates it when it is full. On a full disk it drops lines and raises nothing.

    With `is_stderr`, the process's stderr is redirected to each new file.
    """

    def __init__(self, path: Path, is_stderr: bool = False) -> None:
        self.path = path
        self.is_stderr = is_stderr
        self._file: BinaryIO | None = None
        self._held = ExitStack()
        self._writing = threading.Lock()
        self.write(b"")

    def write(self, data: bytes) -> None:
        with self._writing, suppress(OSError):
            if self._file and self._file.tell() >= LARGEST_PART:
                self.close()
                self.path.replace(older_part(self.path))
            (self._file or self._open()).write(data)

    def close(self) -> None:
        self._file = None
        self._held.close()

    def _open(self) -> BinaryIO:
        self._file = file = self._held.enter_context(open(self.path, "ab", buffering=0))  # noqa: SIM115
        self._held.enter_context(in_use(self.path))
        if self.is_stderr:
            os.dup2(file.fileno(), STDERR)
        return file


class LogReader:
    """Follows a log like `tail -F`, beginning with its rotated part."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._unfinished = b""

    def new_lines(self, is_complete: bool = False) -> Iterator[str]:
        """The lines since the last call. One without a newline is held back, unless `is_complete`."""
        for piece in self._new_pieces():
            self._unfinished += piece
            if piece.endswith(b"\n"):
                yield self._take_line()
        if is_complete and self._unfinished:
            yield self._take_line()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _take_line(self) -> str:
        line = self._unfinished.decode(errors="replace").rstrip()
        self._unfinished = b""
        return line

    def _new_pieces(self) -> Iterator[bytes]:
        unread = self._open_unread_parts()
        if self._file:
            if os.fstat(self._file.fileno()).st_size < self._file.tell():
                self._file.seek(0)  # Someone emptied it.
            yield from self._file
        for part in unread:
            self.close()
            self._file = part
            yield from part

    def _open_unread_parts(self) -> list[BinaryIO]:
        """The unread files, oldest first. Opening the newest first means that a rotation skips nothing."""
        parts: list[BinaryIO] = []
        for path in (self._path, older_part(self._path)):
            with suppress(OSError):
                part = open(path, "rb")  # noqa: SIM115
                known = [file for file in (self._file, *parts) if file]
                if any(os.path.sameopenfile(part.fileno(), file.fileno()) for file in known):
                    part.close()
                    break
                parts.insert(0, part)
        return parts
