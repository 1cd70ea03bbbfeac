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

    def add(self, text: str, is_last: bool = False) -> str:
        """The text that can be passed on now. With `is_last`, only a whole marker holds any back."""
        self.held += text
        if self.found:
            return ""
        starts = [(start, marker) for marker in self._markers if (start := self.held.find(marker)) >= 0]
        if starts:
            end, self.found = min(starts)
        else:
            end = len(self.held) if is_last else self._possible_start()
        passed, self.held = self.held[:end], self.held[end:]
        return passed

    def _possible_start(self) -> int:
        longest = max(map(len, self._markers), default=0)
        for start in range(max(0, len(self.held) - longest), len(self.held)):
            if any(marker.startswith(self.held[start:]) for marker in self._markers):
                return start
        return len(self.held)
