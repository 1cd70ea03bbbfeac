"""Detects a stalled process tree. Progress is new output, I/O or CPU work in any of its processes."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from launcher.process.kept import KeptProcess, Stopwatch
from launcher.units import KIB, MIB

SAMPLE_SECONDS = 0.5
BUSY_CPU_SHARE = 0.05  # polling for a lock, or answering our health checks, takes far less
FEWEST_BYTES = KIB
FEWEST_BYTES_WITH_NEW_PROCESSES = 128 * KIB  # a shell loop reads this much just to start `sleep`
LINES_REMEMBERED = 10_000
COMPILER = re.compile(r"cc1|cc1plus|cicc|nvcc|ptxas|cudafe\+\+|hipcc|clang.*|ld(\.\w+)?|lto1|as|ccec|bisheng")
# What changes in a heartbeat line: the time of day, how long it has waited, and a client's port.
CLOCKS = re.compile(
    r"\d{2,4}[-/]\d\d([-/]\d\d)?T?|\d+:\d\d\b(:\d\d)?([.,]\d+)?|\d{10,}(\.\d+)?|:\d{5}\b"
    r"|\d+(\.\d+)? ?(ms|µs|s|secs?|seconds?|m|mins?|minutes?)\b|(?i:attempt|retry|try) #?\d+"
)


@dataclass(frozen=True)
class _Usage:
    cpu: float = 0
    read: int = 0
    written: int = 0
    resident: int = 0


class Watchdog:
    def __init__(self, outside: Callable[[], Iterable[psutil.Process]] = tuple) -> None:
        """`outside` gives the processes that work for the engine outside its tree, as in a container."""
        self.idle_seconds = 0.0
        self.working_seconds = 0.0  # the whole time, less downloads and builds
        self.is_building = False
        self._outside = outside
        self._clock = Stopwatch()
        self._unsampled = 0.0
        self._usage: dict[int, _Usage] = {}
        self._output_bytes = 0
        self._is_writing = False
        self._seen: set[int] = set()

    def progress(self) -> None:
        self.idle_seconds = 0.0

    def note_line(self, line: str) -> None:
        gist = hash(CLOCKS.sub("", line))
        if gist not in self._seen:
            if len(self._seen) >= LINES_REMEMBERED:
                self._seen.clear()
            self._seen.add(gist)
            self.progress()

    def tick(self, process: KeptProcess) -> None:
        lap = self._clock.lap()
        self.idle_seconds += lap
        self._unsampled += lap
        if not self.is_building and not self._is_writing:
            self.working_seconds += lap
        if self._unsampled >= SAMPLE_SECONDS:
            self._sample(process)
            self._unsampled = 0.0

    def _sample(self, process: KeptProcess) -> None:
        before = self._usage
        self._usage = {}
        self.is_building = False
        for member in (*process.members(), *self._outside()):
            with suppress(psutil.Error), member.oneshot():
                self._usage[member.pid] = _measure(member)
                self.is_building |= bool(COMPILER.fullmatch(member.name()))
        pairs = [(now, before.get(pid, _Usage())) for pid, now in self._usage.items()]
        output = process.output_bytes - self._output_bytes
        self._output_bytes += output
        has_turnover = self._usage.keys() != before.keys()
        fewest = FEWEST_BYTES_WITH_NEW_PROCESSES if has_turnover else FEWEST_BYTES
        self._is_writing = sum(now.written - then.written for now, then in pairs) - output >= fewest
        is_reading = sum(now.read - then.read for now, then in pairs) >= fewest
        is_computing = sum(now.cpu - then.cpu for now, then in pairs) >= BUSY_CPU_SHARE * self._unsampled
        # Reading a mapped file over a slow network shows only as memory that grows.
        is_growing = any(now.resident - then.resident >= MIB // 4 for now, then in pairs if then.resident)
        if self._is_writing or is_reading or is_computing or is_growing:
            self.progress()


def _measure(process: psutil.Process) -> _Usage:
    read = written = 0
    with suppress(psutil.AccessDenied, AttributeError):  # Another user's container, or macOS.
        counters = process.io_counters()
        read = counters.read_chars + counters.read_bytes
        written = counters.write_chars
    return _Usage(sum(process.cpu_times()[:4]), read, written, process.memory_info().rss)
