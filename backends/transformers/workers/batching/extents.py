"""Allocates the KV cache: each sequence gets one contiguous range of slots, with some room to grow."""

from itertools import accumulate

FEWEST_SPARE_SLOTS = 32
SPARE_SHARE = 8  # of a sequence's length, so that moving it costs little beside reading it for each token

Move = tuple[range, range]  # the slots that a sequence had, and those that it has now


class Extents:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.slots: dict[int, range] = {}  # by sequence
        self._rooms: dict[int, range] = {}  # its slots, and the spare ones after them

    def grow(self, sequence_id: int, length: int) -> list[Move]:
        """Give a sequence `length` slots. All sequences together must fit in the capacity.

        Returns the moves of other sequences that make room, ordered so that none overwrites a later one.
        """
        moves: list[Move] = []
        if length > len(self._rooms.get(sequence_id, ())):
            moves = self._find_room(sequence_id, length)
        self.slots[sequence_id] = self._rooms[sequence_id][:length]
        return moves

    def cut(self, sequence_id: int, length: int) -> None:
        """Free all but the first `length` slots of a sequence."""
        if length:
            self.slots[sequence_id] = self._rooms[sequence_id] = self.slots[sequence_id][:length]
        else:
            self.slots.pop(sequence_id, None)
            self._rooms.pop(sequence_id, None)

    def _find_room(self, sequence_id: int, length: int) -> list[Move]:
        rooms = self._rooms
        old = rooms.pop(sequence_id, None)
        if length + sum(map(len, rooms.values())) > self.capacity:
            rooms.update({other: self.slots[other] for other in rooms})
        free = self.capacity - length - sum(map(len, rooms.values()))
        size = length + min(max(FEWEST_SPARE_SLOTS, length // SPARE_SHARE), free // 2)
        others = sorted(rooms, key=lambda other: rooms[other].start)
        starts = [0, *(rooms[other].stop for other in others)]
        stops = [*(rooms[other].start for other in others), self.capacity]
        gaps = list(map(range, starts, stops))
        if old and any(old.start in gap and old.start + size <= gap.stop for gap in gaps):
            rooms[sequence_id] = range(old.start, old.start + size)
            return []
        first, last = _cheapest_to_join(gaps, size)
        start = gaps[first].start
        moves = []
        for other in others[first:last]:
            before = self.slots[other]
            rooms[other] = range(start, start + len(rooms[other]))
            self.slots[other] = rooms[other][: len(before)]
            moves.append((before, self.slots[other]))
            start = rooms[other].stop
        rooms[sequence_id] = range(start, start + size)
        return moves


def _cheapest_to_join(gaps: list[range], size: int) -> tuple[int, int]:
    """The first and last index of adjacent gaps that add up to `size` with the fewest slots to move."""
    free = [0, *accumulate(map(len, gaps))]
    first = 0
    choices = []
    for last in range(len(gaps)):
        while free[last + 1] - free[first + 1] >= size:
            first += 1
        if (joined := free[last + 1] - free[first]) >= size:
            choices.append((gaps[last].stop - gaps[first].start - joined, first, last))
    return min(choices)[1:]
