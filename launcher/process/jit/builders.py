"""Proves that a build lock is dead, where the kernel cannot: on a folder that machines or users share.

Every launcher whose engine may build in the folder holds a lock on a note of its own there. The note lists
the build locks that its engine does not own. One that every such note lists has no owner. Nobody waits.
"""

import fcntl
import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.process.jit.locks import is_owned_by, lock_files

FORMAT = 1


class Builder:
    """This launcher's note. Entered before the engine is spawned, and left after it has ended."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / f"guard-{secrets.token_hex(6)}"
        self._disowned: set[str] = set()

    def __enter__(self) -> "Builder":
        # Hidden until it is locked: an unlocked note would be taken for a dead launcher's.
        draft = self._path.with_name(f".{self._path.name}")
        self._note = open(draft, "w")
        with suppress(OSError):
            fcntl.flock(self._note, fcntl.LOCK_EX)
        draft.rename(self._path)
        self.disown_others(list)
        return self

    def __exit__(self, *_: object) -> None:
        self._path.unlink(missing_ok=True)
        self._note.close()

    def disown_others(self, engine: Callable[[], list[psutil.Process]]) -> None:
        """List in the note each build lock that our engine does not own. A lock never changes owner."""
        locks = {identity: path for path in lock_files([self.folder]) if (identity := self._identity(path))}
        unseen = locks.keys() - self._disowned
        members = engine() if unseen else []
        others = {identity for identity in unseen if not is_owned_by(locks[identity], members)}
        if others:
            self._disowned = (self._disowned & locks.keys()) | others
            with suppress(OSError):  # Without the note, the others only lack a proof.
                self._note.seek(0)
                self._note.truncate()
                json.dump({"format": FORMAT, "disowned": sorted(self._disowned)}, self._note)
                self._note.flush()
                os.fsync(self._note.fileno())

    def is_disowned(self, lock: Path) -> bool:
        identity = self._identity(lock)
        return identity in self._disowned and all(identity in disowned for disowned in self._others())

    def is_alone(self) -> bool:
        return not self._others()

    def _others(self) -> list[list[str]]:
        notes = (_read_note(note) for note in self.folder.glob("guard-*") if note != self._path)
        return [disowned for disowned in notes if disowned is not None]

    def _identity(self, lock: Path) -> str:
        """A name for the lock that is the same on every machine, and new each time that it is taken."""
        with suppress(OSError):
            return f"{lock.relative_to(self.folder)} {lock.stat().st_mtime_ns}"
        return ""


def _read_note(note: Path) -> list[str] | None:
    """The locks that a note disowns. If its launcher is dead, delete it and return None."""
    try:
        with open(note) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return list(json.load(file)["disowned"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError):  # It is empty, or being written.
        return []
    with suppress(OSError):
        note.unlink()
    return None
