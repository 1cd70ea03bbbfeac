"""Estimates how long a running download will still take, by watching it."""

import time
from collections.abc import Collection
from concurrent.futures import Future, wait
from pathlib import Path

from launcher.models.origin import Origin
from launcher.stores.table import store_of
from launcher.workspace import Workspace

WATCH_SECONDS = 3


def download_seconds_left(origins: Collection[Origin], fetching: Future[None], workspace: Workspace) -> float:
    """The time left, at the speed of the next few seconds in which bytes arrive. 0 if it ends before that."""
    before = _bytes_left(origins, workspace.settings.home)
    since = None
    while not wait([fetching], 0.25).done:
        workspace.raise_if_cancelled()
        left = _bytes_left(origins, workspace.settings.home)
        now = time.monotonic()
        if since is None:  # Connecting, or a pause that the store asks for, says nothing about the line.
            if left < before:
                since = now
            before = left
        elif now - since >= WATCH_SECONDS and left < before:
            return left * (now - since) / (before - left)
    return 0


def _bytes_left(origins: Collection[Origin], home: Path) -> int:
    left = 0
    for origin in origins:
        if origin.snapshot:
            cache = store_of(origin.snapshot).cache(home)
            left += sum(cache.bytes_left(origin.snapshot, name) for name in origin.missing)
    return left
