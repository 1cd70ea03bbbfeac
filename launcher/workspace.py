"""What every slow step needs: the settings, a reporter, and the folders under STOKER_HOME."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.files import slug
from launcher.report import Reporter
from launcher.units import MIB

LOGS_KEPT = 100
LOG_BYTES_KEPT = 256 * MIB


@dataclass(frozen=True)
class Workspace:
    """Given to every slow step. `with reporter.stage(name, title) as stage` shows one to the user."""

    settings: Settings
    reporter: Reporter
    cancelled: threading.Event = field(default_factory=threading.Event, kw_only=True)

    def raise_if_cancelled(self) -> None:
        """For a step in a thread of its own, which Ctrl-C does not reach."""
        if self.cancelled.is_set():
            raise CancelledError

    def pause(self, seconds: float) -> None:
        """A sleep that a cancellation ends."""
        self.cancelled.wait(seconds)
        self.raise_if_cancelled()

    def folder(self, *names: str) -> Path:
        path = self.settings.home.joinpath(*names)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def new_log(self, subject: str) -> Path:
        logs = self.folder("logs")
        _remove_old_logs(logs)
        stamp = time.strftime("%Y%m%d-%H%M%S") + f".{time.time_ns() // 1_000_000 % 1000:03}"
        return logs / f"{stamp}-{slug(subject)}-{os.getpid()}.log"

    @contextmanager
    def lock(self, path: Path, what: str, progress: Callable[[], object] = tuple) -> Iterator[None]:
        """Hold a lock that the kernel releases if its owner dies.

        A wait is reported. It ends after --lock-timeout, counted from the last change of `progress`.
        """
        from filelock import FileLock, Timeout  # A plan needs no lock, and this import is slow.

        path.parent.mkdir(parents=True, exist_ok=True)
        lock, owner_note = FileLock(path), path.with_name(path.name + ".owner")

        def owner() -> str:
            with suppress(OSError):
                return owner_note.read_text()
            return "another process"

        def acquired() -> bool:
            with suppress(Timeout):
                lock.acquire(timeout=0.2)
            return lock.is_locked

        if not acquired():
            limit, seen, since = self.settings.lock_timeout, progress(), time.monotonic()
            with self.reporter.stage("wait", f"Waiting for {owner()}, which is {what}"):
                while not acquired():
                    self.raise_if_cancelled()
                    if (now := progress()) != seen:
                        seen, since = now, time.monotonic()
                    if time.monotonic() - since > limit:
                        raise StokerError(
                            "lock-timeout", f"Gave up after {limit:g} s: {owner()} is still {what}."
                        )
        try:
            with suppress(OSError):  # The note is optional; the real work will report a full disk.
                owner_note.write_text(f"pid {os.getpid()} on {socket.gethostname()}")
            yield
        finally:
            lock.release()


def older_part(log: Path) -> Path:
    """Holds what a log had in it at its last rotation."""
    return log.with_name(f"{log.name}.1")


def _remove_old_logs(folder: Path) -> None:
    """By their last line, since a server that stopped just now may have begun its log months ago."""
    found = []
    for log in folder.glob("*.log"):
        with suppress(OSError):
            amount = sum(part.stat().st_size for part in (log, older_part(log)) if part.exists())
            found.append((log.stat().st_mtime, log, amount))
    total = 0
    for count, (_, log, amount) in enumerate(sorted(found, reverse=True), 1):
        total += amount
        if count > LOGS_KEPT or total > LOG_BYTES_KEPT:
            with suppress(OSError), exclusive_use(log) as unused:
                if unused:
                    older_part(log).unlink(missing_ok=True)
                    log.unlink()


@contextmanager
def in_use(path: Path) -> Iterator[None]:
    """Mark a file or folder as in use, with a shared lock. Works on a read-only file system too."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # `exclusive_use` holds it for an instant; some network file systems have no locks at all.
        for _ in range(20):
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def exclusive_use(path: Path) -> Iterator[bool]:
    """Whether nobody has marked `path` as in use."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)
