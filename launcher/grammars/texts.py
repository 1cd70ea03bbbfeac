"""The grammar of a text that matches a regular expression: bare, or as a JSON string."""

import json
import math
from collections.abc import Callable
from functools import cache, partial

from launcher.grammars import expressions as ex
from launcher.grammars.automata import Automata, Transitions, descendants
from launcher.grammars.characters import UNICODE, Ranges, complement, intersection, listed
from launcher.grammars.expressions import Expression
from launcher.grammars.limits import MOST_REPEATS, Budget, Unenforceable
from launcher.grammars.rules import Rules

MOST_STATES = 1500  # of a pattern with a limit on its length; xgrammar takes time for each
QUOTE = ex.one_of('"')
ESCAPED = ((0, 0x1F), *listed('"\\\x7f'))
BEYOND_ASCII = intersection(UNICODE, ((0x80, 0x10FFFF),))
SHORT_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
HEX = "0123456789abcdefABCDEF"


def _hex(*digits: str) -> Expression:
    return ex.sequence(ex.one_of("u"), *map(ex.one_of, digits))


# What follows the backslash in the escape of any character beyond ASCII. A surrogate must have its pair.
UNICODE_ESCAPE = ex.choice(
    [
        _hex("0", "0", HEX[8:], HEX),
        _hex("0", HEX[1:], HEX, HEX),
        _hex("123456789abcefABCEF", HEX, HEX, HEX),
        _hex("dD", HEX[:8], HEX, HEX),
        ex.sequence(_hex("dD", "89abAB", HEX, HEX), ex.one_of("\\"), _hex("dD", "cdefCDEF", HEX, HEX)),
    ]
)


class Texts:
    def __init__(self, rules: Rules, automata: Automata, budget: Budget) -> None:
        self._budget = budget
        self._rules = rules
        self._automata = automata
        self._spelt = cache(self._spell)

    def bare(self, text: Expression) -> ex.Rule:
        return self._rules.rule(("bare", text), "pattern", partial(self._lexeme, text, False))

    def quoted(self, text: Expression) -> Expression:
        return self._rules.rule(("quoted", text), "pattern", partial(self._lexeme, text, True))

    def with_length(self, text: Expression, least: int, most: float) -> Expression:
        """If the exact automaton would be very large, the text is held to less than `most`."""
        if least > MOST_REPEATS:
            raise Unenforceable(f"minLength is over {MOST_REPEATS}")
        if most > MOST_REPEATS:
            most = math.inf
        if text is ex.ANY_TEXT or least > most:
            return ex.repeat(ex.ANY_CHARACTER, least, most)
        self._budget.spend(4 * len(descendants(text)), "pattern")
        if is_plain(text) and least <= _length(text, min):
            if _length(text, max) <= most:
                return text
            least = 0
        if most < math.inf:
            room = MOST_STATES // len(self._automata.transitions(text))
            if most > room and is_plain(text) and not least and (shorter := _shortened(text, int(most))):
                return shorter
            most = min(most, max(room, 2 * least, 64))
        return ex.both([text, ex.repeat(ex.ANY_CHARACTER, least, most)])

    def _lexeme(self, text: Expression, is_quoted: bool) -> Expression:
        quote = QUOTE if is_quoted else ex.EMPTY
        regular = ex.sequence(quote, self._spelt(text) if is_quoted else text, quote)
        if is_plain(text):
            return ex.Lexeme(regular, regular)
        first = self._state(self._automata.transitions(text), text, is_quoted)
        return ex.Lexeme(regular, ex.sequence(quote, first))

    def _state(self, transitions: Transitions, state: Expression, is_quoted: bool) -> Expression:
        def write() -> Expression:
            ways = [QUOTE if is_quoted else ex.EMPTY] * state.is_nullable
            for target, ranges in transitions[state].items():
                step = self._spelt(ex.chars(ranges)) if is_quoted else ex.chars(ranges)
                rest = self._state(transitions, target, is_quoted)
                ways += [
                    ex.sequence(way, rest) for way in (step.items if isinstance(step, ex.Choice) else [step])
                ]
            return ex.choice(ways)

        return self._rules.rule(("state", state, is_quoted), "pattern", write)

    def _spell(self, text: Expression) -> Expression:
        """The same texts as they stand between a JSON string's quotes."""
        match text:
            case ex.Chars(ranges):
                return _spell_characters(ranges, may_escape_all=True)
            case ex.Literal(characters):
                return ex.literal(json.dumps(characters, ensure_ascii=False)[1:-1])
            case ex.Sequence(items):
                return ex.sequence(*map(self._spelt, items))
            case ex.Choice(items):
                return ex.choice(map(self._spelt, items))
            case ex.Both(items):
                return ex.both(map(self._spelt, items))
            case ex.Repeat(item, least, most):
                return ex.repeat(self._spelt(item), least, most)
        assert isinstance(text, ex.Not)
        # Another spelling of a forbidden text must not pass.
        plainly = ex.repeat(_spell_characters(UNICODE, may_escape_all=False))
        return ex.both([plainly, ex.negated(self._spelt(text.item))])


def _spell_characters(ranges: Ranges, may_escape_all: bool) -> Expression:
    special = [chr(code) for first, last in intersection(ranges, ESCAPED) for code in range(first, last + 1)]
    escapes = [ex.one_of("".join(SHORT_ESCAPES.get(character, "") for character in special))]
    codes = [f"{ord(character):02x}" for character in special if character not in SHORT_ESCAPES]
    for first in "017":
        escapes.append(_hex("0", "0", first, "".join(code[1] for code in codes if code[0] == first)))
    if may_escape_all and intersection(ranges, BEYOND_ASCII) == BEYOND_ASCII:
        escapes.append(UNICODE_ESCAPE)
    plain = ex.chars(intersection(ranges, complement(ESCAPED)))
    return ex.choice([plain, ex.sequence(ex.one_of("\\"), ex.choice(escapes))])


def is_plain(text: Expression) -> bool:
    """Whether GBNF can say it as it is.

    A repeat of what may be empty would be a left recursion, and nested repeats multiply a parser's stacks.
    """

    @cache
    def nested_repeats(node: Expression) -> float:
        if isinstance(node, ex.Both | ex.Not) or (isinstance(node, ex.Repeat) and node.item.is_nullable):
            return math.inf
        inner = max(map(nested_repeats, node.children), default=0)
        return inner + (isinstance(node, ex.Repeat) and node.most > 1)

    return nested_repeats(text) <= 2


def _length(text: Expression, extreme: Callable[..., float]) -> float:
    """The shortest or the longest match of a plain expression; `extreme` is min or max."""

    @cache
    def measure(node: Expression) -> float:
        match node:
            case ex.Literal(characters):
                return len(characters)
            case ex.Sequence(items):
                return sum(map(measure, items))
            case ex.Choice(items):
                return extreme(map(measure, items), default=0)
            case ex.Repeat(item, least, most):
                return measure(item) * extreme(least, most)
        return 1

    return measure(text)


def _shortened(text: Expression, most: int) -> Expression | None:
    """The plain expression with one limit on all its repeats, so that no match is longer than `most`."""

    @cache
    def limited(node: Expression, limit: int) -> Expression:
        match node:
            case ex.Sequence(items):
                return ex.sequence(*(limited(item, limit) for item in items))
            case ex.Choice(items):
                return ex.choice(limited(item, limit) for item in items)
            case ex.Repeat(item, fewest, repeats):
                return ex.repeat(limited(item, limit), fewest, max(fewest, min(repeats, limit)))
        return node

    fits = 0
    too_long = most + 1
    while too_long - fits > 1:
        middle = (fits + too_long) // 2
        if _length(limited(text, middle), max) <= most:
            fits = middle
        else:
            too_long = middle
    return limited(text, fits) if fits >= 64 else None
