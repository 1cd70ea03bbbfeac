"""Sets of characters, as sorted ranges of code points."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from itertools import groupby

Ranges = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
UNICODE: Ranges = ((0, 0xD7FF), (0xE000, LAST))  # UTF-8 has no surrogates.


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    gaps = []
    start = 0
    for first, last in union([*ranges, (0xD800, 0xDFFF), (LAST + 1, LAST + 1)]):
        if start < first:
            gaps.append((start, first - 1))
        start = last + 1
    return tuple(gaps)


def intersection(one: Ranges, other: Ranges) -> Ranges:
    return complement((*complement(one), *complement(other)))


def listed(characters: str) -> Ranges:
    return union((ord(each), ord(each)) for each in characters)


@cache
def in_python(escape: str) -> Ranges:
    r"""What \d, \s or \w matches in Python and in Rust, where they are not limited to ASCII."""
    characters = "".join(map(chr, range(0x40000)))  # The planes above have no such character.
    return tuple((run.start(), run.end() - 1) for run in re.finditer(rf"\{escape}+", characters))


def in_category(name: str) -> Ranges:
    """The characters of a general category, such as L or Lu. There are none for an unknown name."""
    return union(span for category, span in _categories() if name in (category, category[0]))


@cache
def _categories() -> list[tuple[str, tuple[int, int]]]:
    spans = []
    first = 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(LAST + 1)))):
        length = len(list(run))
        spans.append((category, (first, first + length - 1)))
        first += length
    return spans
