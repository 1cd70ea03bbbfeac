"""Removes the stale locks and half-written libraries that a killed build leaves."""

import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher.process.jit.locks import BuildLock, Proof, find_locks
from launcher.report import Reporter

ELF_HEADER = struct.Struct("<4s36xQ10xHH")  # magic; then the offset, entry size and count of the sections


def clear(locks: Iterable[BuildLock]) -> list[BuildLock]:
    cleared = [lock for lock in locks if lock.is_unowned]
    for lock in cleared:
        lock.path.unlink(missing_ok=True)
    return cleared


def repair(root: Path, reporter: Reporter, is_disowned: Proof | None = None) -> list[BuildLock]:
    """Make the folder safe to build in, and return the locks that have an owner.

    Free locks go too: they are harmless to the torch that left them, and hang an older one.
    """
    locks = find_locks([root], is_disowned)
    for lock in clear(locks):
        if lock.state == "stale":
            reporter.warn(f"Cleared a build lock whose owner is dead: {lock.path}")
    owned = [lock for lock in locks if not lock.is_unowned]
    busy = {lock.path.parent for lock in owned}
    for library in (*root.glob("*/*.so"), *root.glob("*/*/*.so")):
        with suppress(OSError):
            is_built_here = library.with_name("build.ninja").exists() and library.parent not in busy
            if is_built_here and _is_half_written(library):
                library.unlink()  # ninja takes it for finished, and would never link it again.
                reporter.warn(f"Removed a half-written library, to be built again: {library}")
    return owned


def _is_half_written(library: Path) -> bool:
    with open(library, "rb") as file:
        header = file.read(ELF_HEADER.size)
    if len(header) < ELF_HEADER.size or not any(header):  # The linker writes the header last.
        return True
    magic, offset, entry_size, count = ELF_HEADER.unpack(header)
    return bool(magic == b"\x7fELF" and library.stat().st_size < offset + entry_size * count)
