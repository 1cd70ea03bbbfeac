"""Where saved conversations lie: in files that exist only in memory, or in the folder that the user named."""

import fcntl
import os
import re
import secrets
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import usage_error
from launcher.units import MIB
from launcher.workspace import exclusive_use, in_use

FORMAT = 1
SUBFOLDER = "stoker-conversations"
FILE_NAME = re.compile(r"(?P<used_at>\d+)-(?P<owner>\w+)-(?P<key>\w+)-(?P<checksum>\w+)\.v(?P<format>\d+)")
UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class Label:
    used_at: int  # about when the conversation had its last turn, in nanoseconds
    owner: str  # a digest of the model's name
    key: str  # a digest of all that decides what the bytes mean


@dataclass(frozen=True)
class Saved:
    """One conversation's file."""

    label: Label
    path: Path  # by which an engine of ours can open it
    size: int


class Storage(ABC):
    is_memory: bool

    @abstractmethod
    def listed(self) -> list[Saved]: ...

    @abstractmethod
    def new_file(self) -> AbstractContextManager[Path]:
        """An empty file for an engine to write. It is deleted on the way out, unless it was kept."""

    @abstractmethod
    def stop_writes(self, file: Path) -> None:
        """Make further writes to a new file fail, if that is possible."""

    @abstractmethod
    def keep(self, file: Path, label: Label) -> None: ...

    @abstractmethod
    def is_intact(self, saved: Saved) -> bool: ...

    @abstractmethod
    def drop(self, saved: Saved) -> None: ...


class MemoryStorage(Storage):
    """Linux's memfd files. They have no name in any folder, and the kernel frees them when we end."""

    is_memory = True

    def __init__(self) -> None:
        self._descriptors: dict[Saved, int] = {}

    def listed(self) -> list[Saved]:
        return list(self._descriptors)

    @contextmanager
    def new_file(self) -> Iterator[Path]:
        assert sys.platform == "linux"
        descriptor = os.memfd_create("conversation", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.fchmod(descriptor, 0o600)
            yield _path_of(descriptor)
        finally:
            os.close(descriptor)

    def stop_writes(self, file: Path) -> None:
        assert sys.platform == "linux"
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK
        fcntl.fcntl(int(file.name), fcntl.F_ADD_SEALS, seals)

    def keep(self, file: Path, label: Label) -> None:
        self.stop_writes(file)
        descriptor = os.dup(int(file.name))
        self._descriptors[Saved(label, _path_of(descriptor), file.stat().st_size)] = descriptor

    def is_intact(self, saved: Saved) -> bool:
        return True  # It is sealed.

    def drop(self, saved: Saved) -> None:
        if saved in self._descriptors:
            os.close(self._descriptors.pop(saved))


class FolderStorage(Storage):
    """A private folder, which several servers may share. A file's name has its label and checksum."""

    is_memory = False

    def __init__(self, parent: Path) -> None:
        self._folder = parent / SUBFOLDER
        try:
            _make_private(self._folder)
        except OSError as error:
            message = f"Cannot keep conversations in {self._folder}: {error.strerror}."
            raise usage_error(message, "Give --state-folder a folder that you can write to.") from error
        for file in self._folder.glob(f"*{UNFINISHED}"):
            with suppress(OSError), exclusive_use(file) as is_abandoned:
                if is_abandoned:
                    file.unlink()

    def listed(self) -> list[Saved]:
        found = []
        for file in self._folder.glob("*.v*"):
            if name := FILE_NAME.fullmatch(file.name):
                key = name["key"] if int(name["format"]) == FORMAT else ""  # It still counts for the bound.
                with suppress(OSError):
                    label = Label(int(name["used_at"]), name["owner"], key)
                    found.append(Saved(label, file, file.stat().st_size))
        return found

    @contextmanager
    def new_file(self) -> Iterator[Path]:
        _make_private(self._folder)  # The user may have deleted it, to forget the conversations.
        file = self._folder / f"{secrets.token_hex(8)}{UNFINISHED}"
        file.touch(0o600, exist_ok=False)
        try:
            with in_use(file):
                yield file
        finally:
            file.unlink(missing_ok=True)

    def stop_writes(self, file: Path) -> None:
        """A file on a disk cannot be sealed. It is deleted once the engine has written it."""

    def keep(self, file: Path, label: Label) -> None:
        file.rename(self._folder / f"{label.used_at}-{label.owner}-{label.key}-{_checksum(file)}.v{FORMAT}")

    def is_intact(self, saved: Saved) -> bool:
        try:
            return saved.path.stem.endswith(f"-{_checksum(saved.path)}")
        except OSError:
            return False

    def drop(self, saved: Saved) -> None:
        with suppress(OSError):
            saved.path.unlink()


def _path_of(descriptor: int) -> Path:
    """Only processes of the same user can follow this path."""
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")


def _make_private(folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
        raise PermissionError(0, "it is a link, or belongs to another user")
    folder.chmod(0o700)
    if folder.stat().st_mode & 0o077:
        raise PermissionError(0, "its file system cannot keep other users out")


def _checksum(file: Path) -> str:
    checksum = 0
    with open(file, "rb", buffering=0) as opened:
        while block := opened.read(MIB):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
