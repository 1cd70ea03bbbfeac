"""Where each sequence lies in the shared cache: in one run of slots, with a little room to grow."""

from collections.abc import Mapping

FEWEST_SPARE_SLOTS = 32
SPARE_SHARE = 16  # of a sequence's length, so that moving it costs little beside reading it for each token
MOST_SPREAD = 1.25  # slots up to the last one in use, for each token; beyond it a newcomer closes the gaps

Move = tuple[range, range]  # the slots that a sequence had, and those that it has now


class Extents:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.slots: dict[int, range] = {}  # by sequence, from the lowest slot up

    @property
    def end(self) -> int:
        return max((slots.stop for slots in self.slots.values()), default=0)

    def grow(self, lengths: Mapping[int, int]) -> list[Move]:
        """Give these sequences their new lengths. All sequences together must fit in the capacity."""
        before = dict(self.slots)
        for sequence_id, length in lengths.items():
            start = before[sequence_id].start if sequence_id in before else self._next_start()
            self.slots[sequence_id] = range(start, start + length)
        has_newcomer = len(self.slots) > len(before)
        if self._overlaps() or (has_newcomer and self.end > MOST_SPREAD * self._tokens()):
            self._pack()
        moves = [(old, self.slots[sequence_id][: len(old)]) for sequence_id, old in before.items()]
        return [(old, new) for old, new in moves if old != new]

    def _tokens(self) -> int:
        return sum(map(len, self.slots.values()))

    def _next_start(self) -> int:
        last = next(reversed(self.slots.values()), None)
        return last.stop + _spare(last) if last else 0

    def _overlaps(self) -> bool:
        limits = [*(slots.start for slots in self.slots.values()), self.capacity][1:]
        return any(slots.stop > limit for slots, limit in zip(self.slots.values(), limits, strict=True))

    def _pack(self) -> None:
        fair_share = (self.capacity - self._tokens()) // len(self.slots)
        start = 0
        for sequence_id, slots in self.slots.items():
            self.slots[sequence_id] = range(start, start + len(slots))
            start += len(slots) + min(_spare(slots), fair_share)


def _spare(slots: range) -> int:
    return max(FEWEST_SPARE_SLOTS, len(slots) // SPARE_SHARE)
