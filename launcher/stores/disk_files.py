"""Looks at the files in a cache without following links, which may lead to somebody else's files."""

import os
from pathlib import Path


def files_under(folder: Path) -> list[Path]:
    """The files and links at any depth. Empty if `folder` itself is a link."""
    if folder.is_symlink():
        return []
    entries = (Path(root, name) for root, folders, names in os.walk(folder) for name in (*folders, *names))
    return sorted(path for path in entries if path.is_symlink() or not path.is_dir())


def link_target(path: Path) -> Path | None:
    """Where a link points, without following any further one. None if it is not a link."""
    return Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else None


def stamp_of(path: Path) -> list[int]:
    """A file's size and time, which change when it is written or replaced."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
