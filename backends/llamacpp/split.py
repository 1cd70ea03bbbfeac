"""Which layers each device gets. The output layer counts as the last of them."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate


def balanced(sizes: Sequence[int], devices: int) -> list[int]:
    """Where each device's layers end, so that the fullest device holds the least."""
    before = [0, *accumulate(sizes)]

    def ends(room: int) -> list[int]:
        found = [0]
        for _ in range(devices):
            found.append(bisect_right(before, before[found[-1]] + room) - 1)
        return found[1:]

    if devices == 1:
        return [len(sizes)]
    return ends(bisect_left(range(before[-1]), True, key=lambda room: ends(room)[-1] == len(sizes)))


def proportional(layers: int, parts: Sequence[float]) -> list[int]:
    """Where each device's layers end, as the engine reads --tensor-split."""
    return [sum(n * sum(parts) < layers * done for n in range(layers)) for done in accumulate(parts)]
