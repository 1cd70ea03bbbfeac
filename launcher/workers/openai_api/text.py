"""From a growing list of tokens to text that is safe to send."""

from collections.abc import Callable, Iterable

INCOMPLETE = "\ufffd"
LONGEST_CHARACTER = 8  # in tokens; past this, the model wrote bytes that will never make one


class Detokenizer:
    """Decodes each token beside the ones before it: spaces and multi-byte characters span tokens."""

    def __init__(self, decode: Callable[[list[int]], str], before: Iterable[int] = ()) -> None:
        self._decode = decode
        self._context = list(before)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if text.endswith(INCOMPLETE) and len(self._pending) < LONGEST_CHARACTER:
            return ""
        # A token that prints nothing is no context: the decoder would strip the next one's space.
        self._context = self._pending if text else self._context[-LONGEST_CHARACTER:] + self._pending
        self._pending = []
        return text

    def rest(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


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
