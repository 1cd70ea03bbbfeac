"""Notices when a file is written in place, which changes what a process that has mapped it reads."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, wait
from pathlib import Path

from launcher.process import probe

PATIENCE = 0.5  # seconds, for a file system to answer


class WatchedFiles:
    """A file that is deleted or replaced by a rename stays whole for that process, and does not count."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._before = {path.resolve(): path.stat() for path in paths}
        self._changed: Path | None = None
        self._lock = threading.Lock()
        self._look: Future[None] | None = None
        self._deadline = 0.0

    def first_changed(self) -> Path | None:
        """It looks in another thread, so a network mount that hangs holds up only the first callers."""
        if not self._before:
            return None
        with self._lock:
            if self._look is None or self._look.done():
                self._look, self._deadline = probe.in_background(self._compare), time.monotonic() + PATIENCE
        wait([self._look], max(0, self._deadline - time.monotonic()))
        return self._changed

    def _compare(self) -> None:
        for path, before in list(self._before.items()):
            try:
                now = path.stat()
            except FileNotFoundError:
                now = None
            except OSError:
                continue
            if now is None or now.st_ino != before.st_ino:
                del self._before[path]  # A later file may be given its inode number.
            elif (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                self._changed = path
                return
