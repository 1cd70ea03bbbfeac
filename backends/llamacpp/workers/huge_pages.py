"""Brings files into Linux's page cache as huge pages, which an engine that maps them reads faster.

The kernel reads a file that way only on request, and only the parts that are not cached already.
"""

import mmap
import os
import re
import signal
from pathlib import Path

HUGE_PAGE = 2 * 1024**2
WINDOW = 16 * HUGE_PAGE
MADV_POPULATE_READ = 22
SECONDS = 8  # The engine reads the rest as usual, and the next start carries on.


def main(arguments: list[str]) -> None:
    signal.alarm(SECONDS)
    for path in arguments:
        with open(path, "rb") as file:
            _cache(file.fileno())


def _cache(file: int) -> None:
    end = os.fstat(file).st_size // HUGE_PAGE * HUGE_PAGE
    for start in range(0, end, WINDOW):
        length = min(WINDOW, end - start)
        if not _maps_as_huge(file, start, length):
            os.posix_fadvise(file, start, length, os.POSIX_FADV_DONTNEED)
            if not _maps_as_huge(file, start, length):
                return  # The file system cannot, or the file is in use: reading on would not help.


def _maps_as_huge(file: int, start: int, length: int) -> bool:
    before = _huge_bytes()
    with mmap.mmap(file, length, prot=mmap.PROT_READ, offset=start) as window:
        window.madvise(mmap.MADV_HUGEPAGE)
        window.madvise(MADV_POPULATE_READ)
        return _huge_bytes() - before > length // 2


def _huge_bytes() -> int:
    found = re.search(r"FilePmdMapped:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return 1024 * int(found[1]) if found else 0
