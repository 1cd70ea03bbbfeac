"""Finds markers, such as stop strings, in text that arrives in pieces."""

from collections.abc import Iterable


class MarkerSearch:
    """Passes text on up to the first marker, holding back whatever may be the start of one."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self.held = ""  # once found: the marker and all after it
        self.found = ""  # the marker

    @property
    def after(self) -> str:
        return self.held.removeprefix(self.found)

    def add(self, text: str) -> str:
        self.held += text
        if self.found:
            return ""
        starts = [(start, marker) for marker in self._markers if (start := self.held.find(marker)) >= 0]
        end, self.found = min(starts) if starts else (self._possible_start(), "")
        passed, self.held = self.held[:end], self.held[end:]
        return passed

    def _possible_start(self) -> int:
        longest = max(map(len, self._markers), default=0)
        for start in range(max(0, len(self.held) - longest), len(self.held)):
            if any(marker.startswith(self.held[start:]) for marker in self._markers):
                return start
        return len(self.held)
