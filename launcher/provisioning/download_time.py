"""How long a running download will still take. Nothing but watching it can tell."""

import time
from collections.abc import Collection
from concurrent.futures import Future, wait

from launcher.models.model import Origin
from launcher.provisioning.checksums import Poll, keep_going
from launcher.provisioning.download import has_arrived
from launcher.stores.huggingface.hub_cache import received_parts

WATCH_SECONDS = 3


def seconds_left(origins: Collection[Origin], fetching: Future[None], poll: Poll = keep_going) -> float:
    """At the speed of the next few seconds in which bytes arrive. 0 if it ends before that."""
    before, since = _bytes_left(origins), None
    while not wait([fetching], 0.25).done:
        poll()
        left, now = _bytes_left(origins), time.monotonic()
        if since is None:  # Connecting, or a pause that the Hub asks for, says nothing about the line.
            before, since = left, now if left < before else None
        elif now - since >= WATCH_SECONDS and left < before:
            return left * (now - since) / (before - left)
    return 0


def _bytes_left(origins: Collection[Origin]) -> int:
    left = 0
    for origin in origins:
        repo = str(origin.repo)
        for name in origin.missing:
            file = origin.hub_files[name]
            received = sum(received_parts(repo, file.blob))
            if not has_arrived(origin, name):
                left += file.size - received
    return left
