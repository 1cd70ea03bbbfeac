"""Prefix caching: the tokens that the KV cache still holds for finished sequences."""

from collections.abc import Callable

FEWEST_REUSED_TOKENS = 16  # Fewer are computed about as quickly as they are copied.
MOST_IDLE = 256  # Each new prompt is compared with all of them.


def common_length(one: list[int], other: list[int]) -> int:
    """The length of the common prefix. It bisects, since comparing slices is far faster than a loop."""
    same, most = 0, min(len(one), len(other))
    while same < most:
        middle = min((same + most + 1) // 2, 2 * same + 64)
        if one[same:middle] == other[same:middle]:
            same = middle
        else:
            most = middle - 1
    return same


class IdlePrefixes:
    def __init__(self, cut: Callable[[int, int], None]) -> None:
        self._cut = cut  # tells the cache how many of a sequence's tokens to keep
        self.tokens: dict[int, list[int]] = {}  # by sequence, the least recently used first
        self.size = 0

    def add(self, sequence_id: int, tokens: list[int]) -> None:
        if len(tokens) < FEWEST_REUSED_TOKENS:
            return self._cut(sequence_id, 0)
        for other, held in list(self.tokens.items()):
            common = common_length(tokens, held)
            if common == len(held):
                self._shorten(other, 0)
            elif common == len(tokens):
                self.tokens[other] = self.tokens.pop(other)
                return self._cut(sequence_id, 0)
        self.tokens[sequence_id] = tokens
        self.size += len(tokens)
        self._cut(sequence_id, len(tokens))
        if len(self.tokens) > MOST_IDLE:
            self._shorten(next(iter(self.tokens)), 0)
        return None

    def add_oldest(self, sequence_id: int, tokens: list[int]) -> None:
        """Add a restored sequence, which is the first to be evicted."""
        self.tokens = {sequence_id: tokens, **self.tokens}
        self.size += len(tokens)

    def longest_match(self, tokens: list[int]) -> tuple[int, int]:
        """The longest cached prefix: its length and its sequence. A tie goes to the shortest sequence."""
        matches = ((common_length(tokens, held), -len(held), key) for key, held in self.tokens.items())
        common, _, sequence_id = max(matches, default=(0, 0, 0))
        return common, sequence_id

    def take(self, sequence_id: int, length: int, room: int) -> bool:
        """Give an idle sequence's first tokens away. False if more of it would survive `shrink_to(room)`."""
        keys = list(self.tokens)
        with_newer = sum(len(self.tokens[key]) for key in keys[keys.index(sequence_id) :])
        if length < len(self.tokens[sequence_id]) - max(0, with_newer - room):
            return False
        self.size -= len(self.tokens.pop(sequence_id))
        self._cut(sequence_id, length)
        return True

    def shrink_to(self, room: int) -> None:
        """Evict tokens until `room` are left, from the end of the least recently used sequence."""
        while self.size > max(0, room):
            oldest, tokens = next(iter(self.tokens.items()))
            self._shorten(oldest, len(tokens) - (self.size - room))

    def _shorten(self, sequence_id: int, length: int) -> None:
        tokens = self.tokens[sequence_id]
        length = length if length >= FEWEST_REUSED_TOKENS else 0
        self.size -= len(tokens) - length
        del tokens[length:]
        if not length:
            del self.tokens[sequence_id]
        self._cut(sequence_id, length)
