"""The notation for failure signatures, and the matching rules that it expands to."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from launcher.causes import CAUSES, Cause

from .phrases import Phrase, expand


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
    phrase: Phrase
    also: tuple[Phrase, ...]
    unless: tuple[Phrase, ...]


@dataclass(frozen=True)
class Signature:
    """The wordings of one cause, one to a line, from the strongest kind to the weakest.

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
            for wording in wordings(getattr(self, strength.name.lower())):
                phrase, *others = wording.split(" & ")
                also = tuple(Phrase.parse(other) for other in others if not other.startswith("!"))
                unless = tuple(Phrase.parse(other) for other in others if other.startswith("!"))
                yield Rule(CAUSES[self.cause], strength, Phrase.parse(phrase), also, unless)


def wordings(text: str) -> list[str]:
    """Every wording in a block of text, leaving out comments."""
    lines = (line.strip() for line in text.splitlines())
    return [wording for line in lines if line and not line.startswith("#") for wording in expand(line)]
