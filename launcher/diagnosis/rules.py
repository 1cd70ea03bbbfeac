"""The notation for failure signatures, and the matching rules that it expands to."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from launcher.causes import CAUSES, Cause

from .phrases import Phrase, expand

GUESS = "guess"


class Strength(IntEnum):
    WARNING = 1
    LAST_LINE = 2
    WEAK = 3
    GENERIC = 4
    LIKELY = 5
    CLEAR = 6
    DECISIVE = 7


@dataclass(frozen=True)
class Rule:
    cause: Cause
    strength: Strength
    source: str
    phrase: Phrase
    also: tuple[Phrase, ...]
    unless: tuple[Phrase, ...]

    @property
    def is_confirmed(self) -> bool:
        """A source has these words, and they state the cause rather than hint at it."""
        return self.source != GUESS and self.strength >= Strength.LIKELY


@dataclass(frozen=True)
class Signature:
    """The wordings of one cause, from the strongest kind to the weakest.

    Each line is a source and a wording. The source is where the words were found: a project's code or
    binaries, with the blanks of a format string filled in; `report`, a log or message quoted in a public
    bug report or repository; or `guess`, for nowhere.

    A wording is a phrase (see `phrases`). `A & B` also needs B somewhere in the log; `A & !B` forbids it.
    """

    cause: str
    decisive: str = ""  # Explains an error that would otherwise be read as another cause.
    clear: str = ""  # States the cause.
    likely: str = ""  # Counts unless the log shows a stronger match.
    generic: str = ""  # So general that it counts only in an exception's message.
    weak: str = ""  # Wraps many causes, or follows them; counts when nothing else does.
    last_line: str = ""  # Counts only as the log's last line, where it marks a hang.
    warning: str = ""  # Counts even as a warning, provided that the engine never comes up.

    def rules(self) -> Iterator[Rule]:
        for strength in Strength:
            for source, wording in wordings(getattr(self, strength.name.lower())):
                phrase, *others = wording.split(" & ")
                also = tuple(Phrase.parse(other) for other in others if not other.startswith("!"))
                unless = tuple(Phrase.parse(other) for other in others if other.startswith("!"))
                yield Rule(CAUSES[self.cause], strength, source, Phrase.parse(phrase), also, unless)


def wordings(text: str) -> Iterator[tuple[str, str]]:
    """Every wording in a block of text, after its source. Comments are left out."""
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            source, choices = line.split(maxsplit=1)
            yield from ((source, wording) for wording in expand(choices))
