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
