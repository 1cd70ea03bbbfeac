"""Match the signatures against a log, and name the strongest cause, or none."""

import io
import re
from dataclasses import dataclass, field
from functools import cache
from typing import BinaryIO

from launcher.causes import Cause

from .line_kinds import LineKind, kind_of
from .phrases import Finder, MatchedLine, Phrase, spaced_words
from .reading import read_lines
from .rules import Rule, Strength, wordings
from .signatures import HARMLESS, READY, SIGNATURES
from .tracebacks import without_survived

_EVIDENCE_LINES = 4
_EVIDENCE_WIDTH = 300
_EVIDENCE_LEAD = 120
_JSON_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)")


@dataclass(frozen=True)
class Finding:
    """A cause, and the lines of the log that show it. Unless it is `confirmed`, it is a guess."""

    cause: Cause
    evidence: tuple[str, ...]
    confirmed: bool
    wording: str = field(default="", compare=False)  # the words that were found, as the signature has them


def diagnose(stream: BinaryIO, echoed: str = "") -> Finding | None:
    """Read a log to its end, without seeking, and name its root cause if it shows one.

    `echoed` is JSON that the log may quote. A phrase that is also in there is ignored.
    """
    echoed_words = spaced_words(_JSON_ESCAPE.sub(" ", echoed))
    is_echo = cache(lambda phrase: phrase.is_anywhere_in(echoed_words))
    rules, ready, harmless, finder = _compiled_rules()
    current = _Matches()
    earlier = _Matches()
    length = 0
    last_line = b""  # that is not blank
    for batch in map(without_survived, read_lines(stream)):
        for line in finder.search(batch, length):
            kind = kind_of(line.text)
            is_harmless = not harmless.isdisjoint(line.phrases)
            if kind is LineKind.QUOTED or is_harmless or any(map(is_echo, line.phrases)):
                continue
            if ready.isdisjoint(line.phrases):
                current.add(line, kind)
                continue
            # The engine came up, so what went before was harmless, unless an earlier run crashed.
            for crash in current.raised.values():
                earlier.add(crash, LineKind.EXCEPTION)
            current = _Matches()
        length += len(batch)
        last_line = next(filter(bytes.strip, reversed(batch)), last_line)
    for line in finder.search([last_line], length):
        if kind_of(line.text) is not LineKind.QUOTED and not any(map(is_echo, line.phrases)):
            current.last = dict.fromkeys(line.phrases, line)
    return current.best_finding(rules, Strength.WARNING) or earlier.best_finding(rules, Strength.CLEAR)


def diagnose_text(text: str, echoed: str = "") -> Finding | None:
    """Like `diagnose`, for a log that is already in memory."""
    return diagnose(io.BytesIO(text.encode(errors="replace")), echoed)


@cache
def _compiled_rules() -> tuple[list[Rule], set[Phrase], set[Phrase], Finder]:
    rules = [rule for signature in SIGNATURES for rule in signature.rules()]
    ready = {Phrase.parse(wording) for _, wording in wordings(READY)}
    harmless = {Phrase.parse(wording) for _, wording in wordings(HARMLESS)}
    phrases = ready.union(harmless, *((rule.phrase, *rule.also, *rule.unless) for rule in rules))
    return rules, ready, harmless, Finder(phrases)


@dataclass
class _Matches:
    """The first line in which each phrase appears at all, outside a warning, and in an exception.

    `last` has the phrases of the log's last line.
    """

    mentioned: dict[Phrase, MatchedLine] = field(default_factory=dict)
    stated: dict[Phrase, MatchedLine] = field(default_factory=dict)
    raised: dict[Phrase, MatchedLine] = field(default_factory=dict)
    last: dict[Phrase, MatchedLine] = field(default_factory=dict)

    def add(self, line: MatchedLine, kind: LineKind) -> None:
        for phrase in line.phrases:
            self.mentioned.setdefault(phrase, line)
            if kind is not LineKind.WARNING:
                self.stated.setdefault(phrase, line)
            if kind is LineKind.EXCEPTION:
                self.raised.setdefault(phrase, line)

    def best_finding(self, rules: list[Rule], weakest: Strength) -> Finding | None:
        tried = [(rule, self._matching_line(rule)) for rule in rules if rule.strength >= weakest]
        matches = [(rule, line) for rule, line in tried if line]
        if not matches:
            return None
        matches.sort(key=lambda match: _precedence(*match))
        strongest, _ = matches[0]
        cause = strongest.cause
        matches = [(rule, line) for rule, line in matches if rule.cause is cause]
        quotes: dict[int, str] = {}
        for rule, line in matches:
            quotes.setdefault(line.number, _quote(line, rule.phrase))
            for phrase in rule.also:
                quotes.setdefault(self.mentioned[phrase].number, _quote(self.mentioned[phrase], phrase))
        best = sorted(list(quotes)[:_EVIDENCE_LINES])
        confirmed = any(rule.is_confirmed for rule, _ in matches)
        evidence = tuple(dict.fromkeys(quotes[number] for number in best))
        wording = "; ".join(map(str, (strongest.phrase, *strongest.also)))
        return Finding(cause, evidence, confirmed, wording)

    def _matching_line(self, rule: Rule) -> MatchedLine | None:
        seen = self.mentioned.keys()
        if not (seen >= set(rule.also) and seen.isdisjoint(rule.unless)):
            return None
        if rule.strength is Strength.WARNING:
            return self.mentioned.get(rule.phrase)
        if rule.strength is Strength.LAST_LINE:
            return self.last.get(rule.phrase)
        if rule.strength is Strength.GENERIC:
            return self.raised.get(rule.phrase)
        return self.stated.get(rule.phrase)


def _precedence(rule: Rule, line: MatchedLine) -> tuple[int, int, int]:
    """Sort key: the strongest match, then the earliest (wrappers follow a cause), then the longest."""
    return -rule.strength, line.number, -sum(map(len, rule.phrase.runs))


def _quote(line: MatchedLine, phrase: Phrase) -> str:
    text = line.text.rstrip()
    start = max(min(line.phrases[phrase] - _EVIDENCE_LEAD, len(text) - _EVIDENCE_WIDTH), 0)
    end = start + _EVIDENCE_WIDTH
    # Evidence is shown on a terminal, which must not obey control characters from a log.
    excerpt = "".join(character if character.isprintable() else " " for character in text[start:end])
    return ("..." if start else "") + excerpt.strip() + ("..." if end < len(text) else "")
