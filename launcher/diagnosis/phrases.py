"""Phrases, and a quick way to find hundreds of them in a log.

A phrase is a run of whole words in one line. Case and punctuation are ignored, so it survives any
quoting. `*` skips any words, `^` and `$` are the ends of the line, and `{a|b}` is either wording.
The endings of some class names are words of their own, so `Tokenizer` also finds `LlamaTokenizer`.
So are `sm` and `gfx` before a number: `gfx` finds any AMD target, and `sm120` also finds `sm_120`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from string import ascii_letters, digits

_ENDINGS = ("tokenizer", "config", "forcausallm", "forconditionalgeneration")
_WORD = rf"(?ai:sm|gfx)(?=[0-9])|[A-Za-z0-9](?:(?!(?ai:{'|'.join(_ENDINGS)}))[A-Za-z0-9])*"
_DIGITS = digits.encode()
_LETTERS = bytes(byte if chr(byte) in ascii_letters + "\n" else ord(" ") for byte in range(256)).lower()
_REPEATS = 16  # How many lines of a batch are read when they differ only in their numbers.


def expand(wording: str) -> list[str]:
    """Spell out every choice of `{a|b}`."""
    parts = re.split(r"\{(.*?)\}", wording)
    return ["".join(choice) for choice in product(*(part.split("|") for part in parts))]


def spaced_words(text: str) -> str:
    """Normalise a text for searching: lower-case words between single spaces, from ^ to $."""
    return f" ^ {' '.join(re.findall(_WORD, text)).lower()} $ "


def _letters_only(text: bytes) -> bytes:
    """Keep only the letters, which makes most lines of a long log equal to an earlier one."""
    return text.translate(_LETTERS, _DIGITS)


def _vocabulary(letters: bytes) -> list[bytes]:
    for ending in map(str.encode, _ENDINGS):
        letters = letters.replace(ending, b" " + ending)
    return letters.split()


@dataclass(frozen=True)
class Phrase:
    """The runs of words between a phrase's stars, each with a space at both ends."""

    runs: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Phrase":
        runs = (re.findall(rf"{_WORD}|[$^]", run.lower()) for run in text.split("*"))
        return cls(tuple(f" {' '.join(words)} " for words in runs))

    def find(self, words: str) -> int | None:
        """Where the phrase starts in a line's spaced words. It never backtracks."""
        position = 0
        for run in self.runs:
            position = words.find(run, position)
            if position < 0:
                return None
            position += len(run) - 1
        return words.find(self.runs[0])

    def is_anywhere_in(self, words: str) -> bool:
        """Like `find`, but the phrase need not begin or end a line."""
        return all(f" {run} " in words for run in self._plain_runs)

    def __str__(self) -> str:
        return " ... ".join(self._plain_runs)

    @property
    def _plain_runs(self) -> list[str]:
        return [plain for run in self.runs if (plain := run.strip(" ^$"))]


@dataclass(frozen=True)
class MatchedLine:
    """A line of the log, with the column at which each phrase in it starts."""

    number: int
    text: str
    phrases: dict[Phrase, int]


class Finder:
    """Finds phrases in a log. A quick test of each line's words rules out nearly all lines first."""

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        letters = {phrase: _letters_only("".join(phrase.runs).encode()) for phrase in phrases}
        self._needs = {phrase: frozenset(_vocabulary(text)) for phrase, text in letters.items()}

    def search(self, lines: list[bytes], first: int) -> Iterator[MatchedLine]:
        """Yield the lines that hold a phrase, in order. They are numbered from `first`."""
        letter_lines = _letters_only(b"\n".join(lines)).split(b"\n")
        if candidates := self._candidates(set(letter_lines)):
            repeats: Counter[bytes] = Counter()
            for index, letters in enumerate(letter_lines):
                if letters in candidates and repeats[letters] < _REPEATS:
                    repeats[letters] += 1
                    line = _read(first + index, lines[index], candidates[letters])
                    if line.phrases:
                        yield line

    def _candidates(self, letter_lines: set[bytes]) -> dict[bytes, list[Phrase]]:
        """For each line, reduced to its letters, the phrases that may match it."""
        vocabulary = set(_vocabulary(b" ".join(letter_lines)))
        by_key = defaultdict(list)
        for phrase, needs in self._needs.items():
            if needs <= vocabulary:
                by_key[max(needs, key=len)].append((phrase, needs))
        keys = set(by_key)
        candidates = defaultdict(list)
        for letters in letter_lines if keys else ():
            words = _vocabulary(letters)
            for key in keys.intersection(words):
                for phrase, needs in by_key[key]:
                    if needs.issubset(words):
                        candidates[letters].append(phrase)
        return candidates


def _read(number: int, raw: bytes, phrases: list[Phrase]) -> MatchedLine:
    text = raw.decode("utf-8-sig", "replace")
    words = spaced_words(text)
    columns = {}
    for phrase in phrases:
        position = phrase.find(words)
        if position is not None:
            skipped = max(words.count(" ", 0, position) - 1, 0)
            columns[phrase] = next(islice(re.finditer(_WORD, text), skipped, None)).start()
    return MatchedLine(number, text, columns)
