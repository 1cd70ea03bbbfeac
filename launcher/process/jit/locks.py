"""Finds the locks of torch's extension builds, and who owns each.

Up to torch 2.13 the lock is the file's existence, and its owner holds it open. From 2.14 it is a `flock` on a
file that stays. Age proves nothing in either, so a lock is stale only when it provably has no owner.
"""

import fcntl
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from launcher.process.probe import in_container, read
from launcher.process.watchdog import COMPILER
from launcher.units import parse_version

State = Literal["live", "stale", "free", "unknown"]
Proof = Callable[[Path], bool]  # whether every machine and user that builds there has disowned a lock

FIRST_TORCH_WITH_FLOCK = (2, 14)
SHARED_FILE_SYSTEMS = re.compile(
    r"nfs.*|cifs|smb.*|ceph|lustre|gpfs|beegfs|glusterfs|9p|drvfs|virtiofs|fuse.*"
)


@dataclass(frozen=True)
class BuildLock:
    path: Path
    state: State
    pid: int | None = None

    @property
    def is_unowned(self) -> bool:
        return self.state in ("stale", "free")

    @property
    def owner(self) -> str:
        return f"pid {self.pid}" if self.pid else "an owner that cannot be seen from here"

    def to_json(self) -> dict[str, object]:
        return {"path": str(self.path), "state": self.state, "pid": self.pid}


def default_root() -> Path:
    """The folder in which torch builds extensions by default."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return (Path.home() / "Library/Caches" if sys.platform == "darwin" else cache) / "torch_extensions"


def program_root() -> Path:
    """Where a program started from here would build."""
    return Path(os.path.abspath(os.environ.get("TORCH_EXTENSIONS_DIR") or default_root()))


def known_roots(home: Path) -> list[Path]:
    return list(dict.fromkeys([program_root(), default_root(), home / "builds"]))


def lock_files(roots: Iterable[Path]) -> list[Path]:
    paths = {path for root in roots for pattern in ("*/lock", "*/*/lock") for path in root.glob(pattern)}
    return sorted(filter(os.path.isfile, paths))


def find_locks(roots: Iterable[Path], is_disowned: Proof | None = None) -> list[BuildLock]:
    locks = []
    for path in lock_files(roots):
        with suppress(FileNotFoundError):  # Its build has just finished.
            locks.append(examine(path, is_disowned is not None and is_disowned(path)))
    return locks


def is_owned_by(path: Path, processes: list[psutil.Process]) -> bool:
    with suppress(FileNotFoundError):
        return any(_users(path, processes))
    return False


def examine(path: Path, is_disowned: bool = False) -> BuildLock:
    if pid := next(_owners(path), None):
        return BuildLock(path, "live", pid)
    if not _is_closed_everywhere(path, is_disowned):
        return BuildLock(path, "unknown")
    return BuildLock(path, "free" if _built_with(path.parent) >= FIRST_TORCH_WITH_FLOCK else "stale")


def _owners(path: Path) -> Iterator[int]:
    lock = path.stat()
    device = f"{os.major(lock.st_dev):02x}:{os.minor(lock.st_dev):02x}:{lock.st_ino}"
    holders = re.findall(rf"^\d+: FLOCK +\w+ +\w+ +([1-9]\d*) {device} ", read(Path("/proc/locks")), re.M)
    yield from map(int, holders)
    yield from _users(path, [process for process in psutil.process_iter() if process.pid != os.getpid()])


def _users(path: Path, processes: list[psutil.Process]) -> Iterator[int]:
    lock = path.stat()
    folder = path.parent.resolve()
    yield from (process.pid for process in processes if _has_open(process, lock))
    # Compilers outlive a killed owner, and are still writing into the folder.
    for process in processes:
        with suppress(psutil.Error):
            name = process.name()
            if (name == "ninja" or COMPILER.fullmatch(name)) and Path(process.cwd()) == folder:
                yield process.pid


def _has_open(process: psutil.Process, lock: os.stat_result) -> bool:
    with suppress(OSError, psutil.Error):
        if sys.platform != "linux":
            return any(os.path.samestat(os.stat(file.path), lock) for file in process.open_files())
        for descriptor in os.scandir(f"/proc/{process.pid}/fd"):
            with suppress(OSError):
                # The name first: to stat a file on a dead network mount would hang.
                if os.readlink(descriptor).endswith("/lock") and os.path.samestat(descriptor.stat(), lock):
                    return True
    return False


def _is_closed_everywhere(path: Path, is_disowned: bool) -> bool:
    if not is_disowned and SHARED_FILE_SYSTEMS.fullmatch(_file_system(path)):
        return False  # Its owner may be on another machine.
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if sys.platform == "linux":
                # The kernel grants a write lease only if nobody else has the file open, in any container.
                # Breaking one sends a signal, which must be one that we ignore.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                return True
    except BlockingIOError:
        return False
    except FileNotFoundError:
        raise
    except OSError:
        pass  # No lease here, or not on another user's file.
    return is_disowned or (path.stat().st_uid == os.geteuid() and not in_container())


def _file_system(path: Path) -> str:
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((types[folder] for folder in (path, *path.parents) if folder in types), "")


def _built_with(folder: Path) -> tuple[int, ...]:
    """The version of the torch whose headers the folder's build file names."""
    headers = re.search(r"(?:-isystem |-I)'?(/[^\n']*?/torch)/include\b", read(folder / "build.ninja"))
    source = read(Path(re.split(r" -(?:isystem |I)", headers[1])[-1], "version.py")) if headers else ""
    version = re.search(r"^__version__ = .(\S+)", source, re.M)
    return parse_version(version[1]) if version else ()
