"""Describes how far a stage has come, for a log or for a terminal of any width."""

from collections import deque

from launcher.report import Stage
from launcher.units import MIB, size

RATE_WINDOW = 10  # seconds
SHORTEST_MEASUREMENT = 1
LONGEST_DETAIL = 60
SHORTEST_BAR = 8
LONGEST_BAR = 30


class Progress:
    """Measures a stage's rate from what it shows each time that it is described."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._samples: deque[tuple[float, int]] = deque()

    def describe(self) -> str:
        stage = self.stage
        figures = [self._amount(), *self._pace(), stage.detail[:LONGEST_DETAIL], f"{stage.elapsed:.0f} s"]
        return _joined(figures)

    def bar_line(self, width: int) -> tuple[str, str]:
        """The bar and the figures after it, within `width`. The bar gives way first, and then the amounts."""
        stage = self.stage
        share = min(1, stage.done / stage.total) if stage.total else 0
        pace = self._pace() or [f"{stage.elapsed:.0f} s"]
        figures = _joined([self._amount(), *pace])
        # Room for the longest usual figures, so that the bar keeps its length while they change.
        length = min(LONGEST_BAR, width - 1 - max(len(figures), 50))
        if length >= SHORTEST_BAR:
            filled = int(length * share)
            return f"{'━' * filled}{'╌' * (length - filled)} ", figures
        percent = f"{int(100 * share)}%"
        forms = [figures, _joined([percent, *pace]), _joined([percent, pace[-1]])]
        return "", next((form for form in forms if len(form) <= width), percent)

    def _amount(self) -> str:
        stage = self.stage
        amount = size if stage.unit == "bytes" else str
        return f"{amount(min(stage.done, stage.total))} of {amount(stage.total)}" if stage.total else ""

    def _pace(self) -> list[str]:
        """The rate and the time left, as far as they are known."""
        stage = self.stage
        rate = self._rate()
        if rate is None or not stage.total or stage.done >= stage.total:
            return []
        figures = []
        if stage.unit == "bytes":
            figures.append(f"{rate / MIB:.1f} MiB/s" if MIB <= rate < 10 * MIB else f"{size(rate)}/s")
        if rate:
            figures.append(f"{_duration((stage.total - stage.done) / rate)} left")
        return figures

    def _rate(self) -> float | None:
        now = self.stage.elapsed
        done = self.stage.done
        samples = self._samples
        # A resumed download begins with a jump from 0, and a damaged file begins again.
        if samples and (not samples[0][1] or done < samples[-1][1]):
            samples.clear()
        samples.append((now, done))
        while len(samples) > 2 and now - samples[1][0] >= RATE_WINDOW:
            samples.popleft()
        then, done_then = samples[0]
        return (done - done_then) / (now - then) if now - then >= SHORTEST_MEASUREMENT else None


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, seconds):.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _joined(figures: list[str]) -> str:
    return ", ".join(filter(None, figures))
