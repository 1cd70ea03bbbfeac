"""Notices when a file is written in place, which changes what a process that has mapped it reads."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, wait
from pathlib import Path

from launcher.process import probe

PATIENCE = 0.5  # seconds, for a file system to answer


class WatchedFiles:
    """Watches files for writes. A delete or a rename does not count: a mapping keeps the old contents."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.paths = tuple(paths)
        self._before = {path.resolve(): path.stat() for path in self.paths}
        # Only a device with a major number is surely a disk. A network mount has none, and may hang.
        self._are_on_disks = all(os.major(before.st_dev) for before in self._before.values())
        self._changed: Path | None = None
        self._look: Future[None] | None = None

    def first_changed(self) -> Path | None:
        """A file that has changed, if any. It checks in a thread, so a hung mount delays only one call."""
        if self._look is None or self._look.done():
            self._look = probe.in_background(self._compare)
            wait([self._look], PATIENCE)
        return self._changed

    def have_changed(self) -> bool:
        """Whether a file has changed. It never blocks: network files are as `first_changed` saw them."""
        if self._are_on_disks:
            self._compare()
        return self._changed is not None

    def _compare(self) -> None:
        for path, before in self._before.copy().items():
            try:
                now = path.stat()
            except FileNotFoundError:
                now = None
            except OSError:
                continue
            if now is None or now.st_ino != before.st_ino:
                self._before.pop(path, None)  # A later file may be given its inode number.
            elif (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                self._changed = path
                return
