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
        """Raise CancelledError after Ctrl-C, which does not itself reach a step in another thread."""
        if self.cancelled.is_set():
            raise CancelledError

    def pause(self, seconds: float) -> None:
        """Sleep, and raise CancelledError as soon as the work is cancelled."""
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
        path.parent.mkdir(parents=True, exist_ok=True)
        owner_note = path.with_name(path.name + ".owner")
        with _opened(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as lock:
            try:
                is_ours = _wait_for_lock(lock, fcntl.LOCK_EX)
            except OSError as error:
                fix = "Mount it with locks, or set STOKER_HOME and HF_HOME to folders on another file system."
                raise StokerError("io-error", f"Cannot lock {path}: {error.strerror}.", fix) from error
            if not is_ours:
                limit = self.settings.lock_timeout
                seen = progress()
                deadline = time.monotonic() + limit
                with self.reporter.stage("wait", f"Waiting for {_read_owner(owner_note)}, which is {what}"):
                    while not _wait_for_lock(lock, fcntl.LOCK_EX):
                        self.raise_if_cancelled()
                        if (now := progress()) != seen:
                            seen = now
                            deadline = time.monotonic() + limit
                        if time.monotonic() > deadline:
                            message = f"Gave up after {limit:g} s: {_read_owner(owner_note)} is still {what}."
                            raise StokerError("lock-timeout", message)
            with suppress(OSError):  # The note is optional; the real work will report a full disk.
                owner_note.write_text(f"pid {os.getpid()} on {socket.gethostname()}")
            yield


def older_part(log: Path) -> Path:
    """The file that a log is renamed to when it rotates."""
    return log.with_name(f"{log.name}.1")


def _remove_old_logs(folder: Path) -> None:
    """Delete the least recently written logs, beyond the limits on their number and size."""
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
    with _opened(path) as descriptor:
        with suppress(OSError):  # On a file system without locks, nothing ever counts as unused.
            _wait_for_lock(descriptor, fcntl.LOCK_SH)  # `exclusive_use` holds it only for an instant.
        yield


@contextmanager
def exclusive_use(path: Path) -> Iterator[bool]:
    """Lock a file or folder if nobody has marked it as in use, and yield whether that succeeded."""
    with _opened(path) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
        else:
            yield True


@contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _wait_for_lock(descriptor: int, mode: int) -> bool:
    """Try for a fifth of a second. False if another process still holds the lock."""
    for _ in range(20):
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(0.01)
    return False


def _read_owner(note: Path) -> str:
    with suppress(OSError):
        return note.read_text()
    return "another process"
