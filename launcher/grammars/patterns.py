r"""Parses the regexes of JSON Schema (ECMA-262), and Python's spellings of the same things.

Clients check a reply with one dialect or another, in which \d, \s and \w are ASCII or Unicode. So a class
has the characters that it has in both.
"""

import math
import re
from dataclasses import dataclass
from functools import lru_cache

from launcher.grammars import expressions as ex
from launcher.grammars.automata import descendants
from launcher.grammars.characters import (
    Ranges,
    complement,
    in_category,
    in_python,
    intersection,
    listed,
    union,
)
from launcher.grammars.expressions import Expression
from launcher.grammars.limits import MOST_REPEATS, Budget, Unenforceable

LONGEST_PATTERN = 16_384
MOST_PATTERNS = 256  # in one schema
DEEPEST_GROUP = 32
SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
IN_ECMA = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": union([*listed(SPACES), (0x2000, 0x200A)]),
}
CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "0": "\0"}
QUANTIFIER = re.compile(r"(?:([*+?])|\{(?=,?[0-9])([0-9]{0,18})(,?)([0-9]{0,18})\})\??")
GROUP = re.compile(r"\((?:\?(?::|P?<\w+>|([=!])|([is]+):)|(?!\?))")
FLAGS = re.compile(r"\(\?([isu]+)\)")
CODE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{([0-9a-fA-F]{1,5}|10[0-9a-fA-F]{4})\}")
PROPERTY = re.compile(r"([pP])(?:\{(\w+)\}|([A-Z]))")
ANCHOR = re.compile(r"(\^|\\A)|\$|\\[zZ]")


@dataclass(frozen=True, eq=False)
class _Lookahead(Expression):
    item: Expression
    is_negative: bool


@dataclass(frozen=True)
class _Class:
    in_ecma: Ranges
    in_unicode: Ranges

    def inverted(self) -> "_Class":
        return _Class(complement(self.in_ecma), complement(self.in_unicode))


START, END = Expression(), Expression()


@lru_cache(2 * MOST_PATTERNS)
def parse_pattern(pattern: str, is_whole: bool = False) -> Expression:
    """The texts in which the pattern is found, or with `is_whole` those that it matches from end to end."""
    if len(pattern) > LONGEST_PATTERN:
        raise Unenforceable(f"it has over {LONGEST_PATTERN} characters")
    tree = _Parser(pattern).parse()
    resolver = _Resolver()
    if is_whole:
        return resolver.followed(tree, ex.EMPTY, True)
    at_start = resolver.followed(tree, ex.ANY_TEXT, True)
    later = resolver.followed(tree, ex.ANY_TEXT, False)
    if later is at_start:
        return ex.sequence(ex.ANY_TEXT, later)
    return ex.choice([at_start, ex.sequence(ex.repeat(ex.ANY_CHARACTER, 1), later)])


class _Resolver:
    """Replaces anchors and lookaheads, which are conditions on the rest of the text."""

    def __init__(self) -> None:
        self._budget = Budget()

    def followed(self, tree: Expression, rest: Expression, is_at_start: bool) -> Expression:
        """An expression for `tree` and then `rest`."""
        if not self._assertions(tree):
            return ex.sequence(tree, rest)
        if tree is START:
            return rest if is_at_start else ex.NOTHING
        if tree is END:
            return ex.both([ex.EMPTY, rest])
        match tree:
            case _Lookahead(item, is_negative):
                ahead = self.followed(item, ex.ANY_TEXT, is_at_start)
                return ex.both([ex.negated(ahead) if is_negative else ahead, rest])
            case ex.Choice(items):
                return ex.choice([self.followed(item, rest, is_at_start) for item in items])
            case ex.Repeat(item, 0, 1):
                return ex.choice([self.followed(item, rest, is_at_start), rest])
            case ex.Sequence(items):
                return self._in_turn(items, rest, is_at_start)
        raise Unenforceable("it repeats an anchor or a lookahead")

    def _in_turn(self, items: tuple[Expression, ...], rest: Expression, is_at_start: bool) -> Expression:
        consuming = (
            at for at, item in enumerate(items) if item is not START and type(item) is not _Lookahead
        )
        first = next(consuming, len(items))
        for position, item in reversed(list(enumerate(items))):
            self._budget.spend(len(getattr(rest, "items", ())) // 16, "its length")
            rest = self.followed(item, rest, is_at_start and position <= first)
        return rest

    def _assertions(self, tree: Expression) -> bool:
        nodes = descendants(tree)
        self._budget.spend(len(nodes), "its length")
        return any(node is START or node is END or isinstance(node, _Lookahead) for node in nodes)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0
        self._depth = 0
        self._budget = Budget()
        given = self._take(FLAGS)
        self._flags = given[1] if given else ""

    def parse(self) -> Expression:
        tree = self._alternatives()
        if self._position < len(self._pattern):
            raise Unenforceable("it closes a group that is not open")
        return tree

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        found = token.match(self._pattern, self._position)
        if found:
            self._position = found.end()
        return found

    def _skip(self, text: str) -> bool:
        is_next = self._pattern.startswith(text, self._position)
        self._position += len(text) * is_next
        return is_next

    def _next(self) -> str:
        if self._position == len(self._pattern):
            raise Unenforceable("it ends too early")
        self._position += 1
        return self._pattern[self._position - 1]

    def _alternatives(self) -> Expression:
        options: list[list[Expression]] = [[]]
        while self._position < len(self._pattern) and self._pattern[self._position] != ")":
            if self._skip("|"):
                options.append([])
            else:
                options[-1].append(self._quantified(self._atom()))
        return ex.choice(ex.sequence(*items) for items in options)

    def _quantified(self, item: Expression) -> Expression:
        found = self._take(QUANTIFIER)
        if not found:
            return item
        sign, first, comma, second = found.groups()
        if sign:
            return ex.repeat(item, int(sign == "+"), 1 if sign == "?" else math.inf)
        least = int(first or 0)
        most: float = least
        if comma:
            most = min(int(second), MOST_REPEATS) if second else math.inf
        if least > min(most, MOST_REPEATS):
            raise Unenforceable(f"{found[0]} is not a possible number of repeats")
        return ex.repeat(item, least, most)

    def _atom(self) -> Expression:
        if anchor := self._take(ANCHOR):
            return START if anchor[1] else END
        if group := self._take(GROUP):
            return self._group(group[1], group[2] or "")
        if self._skip("(?"):
            raise Unenforceable(f"(?{self._next()} begins a lookbehind or an unknown kind of group")
        if quantifier := self._take(QUANTIFIER):
            raise Unenforceable(f"{quantifier[0]} has nothing to repeat")
        if self._skip("."):
            return ex.chars(complement(listed("" if "s" in self._flags else "\n\r\u2028\u2029")))
        found = self._brackets() if self._skip("[") else self._member()
        self._budget.spend(len(found.in_unicode), "its length")
        return ex.chars(intersection(found.in_ecma, found.in_unicode))

    def _group(self, lookahead: str | None, flags: str) -> Expression:
        self._depth += 1
        if self._depth > DEEPEST_GROUP:
            raise Unenforceable(f"its groups are over {DEEPEST_GROUP} deep")
        outer_flags = self._flags
        self._flags += flags
        item = self._alternatives()
        self._next()
        self._flags = outer_flags
        self._depth -= 1
        return _Lookahead(item, lookahead == "!") if lookahead else item

    def _brackets(self) -> _Class:
        is_inverted = self._skip("^")
        members = []
        while not self._skip("]"):
            if self._skip("[:"):
                raise Unenforceable("it has a POSIX class")
            members.append(self._member(may_be_range=True))
            self._budget.spend(len(members[-1].in_unicode), "its length")
        in_ecma = union(span for member in members for span in member.in_ecma)
        found = _Class(in_ecma, union(span for member in members for span in member.in_unicode))
        return found.inverted() if is_inverted else found

    def _member(self, may_be_range: bool = False) -> _Class:
        first = last = self._character()
        if isinstance(first, _Class):
            return first
        if may_be_range and not self._pattern.startswith("-]", self._position) and self._skip("-"):
            last = self._character()
        if isinstance(last, _Class):  # The hyphen then stands for itself.
            both_ends = listed(first + "-")
            return _Class(union(both_ends + last.in_ecma), union(both_ends + last.in_unicode))
        if first > last:
            raise Unenforceable(f"the range {first}-{last} is out of order")
        ranges: Ranges = ((ord(first), ord(last)),)
        if "i" in self._flags:
            letters = "".join(map(chr, range(ord(first), min(ord(last) + 1, 128))))
            ranges = union(ranges + listed(letters.swapcase()))
        return _Class(ranges, ranges)

    def _character(self) -> str | _Class:
        if not self._skip("\\"):
            return self._next()
        if code := self._take(CODE):
            return chr(int(code[1] or code[2] or code[3], 16))
        if named := self._take(PROPERTY):
            ranges = in_category(named[2] or named[3])
            if not ranges:
                raise Unenforceable(f"\\{named[0]} is not a general category, such as \\p{{L}}")
            return _Class(ranges, ranges) if named[1] == "p" else _Class(ranges, ranges).inverted()
        letter = self._next()
        if letter in "dswDSW":
            found = _Class(IN_ECMA[letter.lower()], in_python(letter.lower()))
            return found if letter.islower() else found.inverted()
        if letter.isascii() and letter.isalnum() and letter not in CONTROLS:
            raise Unenforceable(f"\\{letter} is a backreference, a word boundary or an unknown escape")
        return CONTROLS.get(letter, letter)
