"""Tells whether other programs keep the CPU busy, so that a timing says little about the engine."""

import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

HARMLESS_CORES = 0.5  # A client takes some, and so does a desktop.
HARMLESS_SHARE = 0.15  # of a machine with many cores


class OtherLoad:
    """Counts the CPU time that goes to others than this process and the given ones."""

    def __init__(self, ours: Sequence[psutil.Process]) -> None:
        self._ours = [psutil.Process(), *ours]
        self._time = time.monotonic()
        self._others = self._seconds_of_others()

    def was_busy(self) -> bool:
        """Since the last call."""
        now = time.monotonic()
        others = self._seconds_of_others()
        cores = (others - self._others) / max(now - self._time, 1e-3)
        self._time = now
        self._others = others
        return cores > max(HARMLESS_CORES, HARMLESS_SHARE * (psutil.cpu_count() or 1))

    def _seconds_of_others(self) -> float:
        system = psutil.cpu_times()
        seconds = system.user + system.nice + system.system + getattr(system, "steal", 0.0)
        for process in self._ours:
            with suppress(psutil.Error):
                own = process.cpu_times()
                seconds -= own.user + own.system
        return seconds
