"""Writes a grammar as GBNF, for llama.cpp and xgrammar, or as Lark, for llguidance."""

import json
import math
import re
import string
from collections.abc import Callable
from functools import cache, partial

from launcher.grammars import expressions as ex
from launcher.grammars.characters import Ranges, complement, union
from launcher.grammars.expressions import Expression

# A literal, a class, a token, a count or a comment, each perhaps not closed; or else a name, as the group.
GBNF_TOKEN = re.compile(r'"(?:\\.|[^"])*"?|\[(?:\\.|[^]])*]?|<[^>]*>?|{[^}]*}?|#.*|([a-zA-Z0-9-]+)')
IN_A_CLASS = "[]^-"
BLOCK = 1000  # llama.cpp takes a count over 2000 for no limit at all.
CHAIN = 64  # xgrammar takes time to compile each rule of a chain.


class _Notation:
    """Gives each rule a name when it is first used, and writes it afterwards."""

    def __init__(self) -> None:
        self._names: dict[tuple[Expression, str], str] = {}
        self._named: list[tuple[Expression, str]] = []

    def _name(self, expression: Expression, prefix: str) -> str:
        if (expression, prefix) not in self._names:
            self._names[expression, prefix] = f"{prefix}{len(self._names)}"
            self._named.append((expression, prefix))
        return self._names[expression, prefix]


class Gbnf(_Notation):
    def __init__(self) -> None:
        super().__init__()
        self._chain = cache(self._make_chain)

    def write(self, start: Expression) -> str:
        """The rules, of which the first is `root`."""
        lines = [f"root ::= {self._body(start)}"]
        for expression, prefix in self._named:  # The list grows meanwhile.
            lines.append(f"{self._name(expression, prefix)} ::= {self._body(expression)}")
        return "\n".join(lines) + "\n"

    def write_before(self, lead: Expression, grammar: str) -> str:
        """A client's own grammar, with something before its root. Its names get a prefix."""
        renamed = GBNF_TOKEN.sub(lambda token: f"own-{token[1]}" if token[1] else token[0], grammar)
        first, rules = self.write(lead).split("\n", 1)
        return f"root ::= ({first.removeprefix('root ::= ')}) own-root\n{rules}{renamed}"

    def _body(self, expression: Expression) -> str:
        match expression:
            case ex.Rule(inner) | ex.Lexeme(_, inner):
                return self._item(inner) if isinstance(inner, ex.Rule) else self._body(inner)
            case ex.Choice(items):
                return " | ".join(sorted(map(self._item, items)))
            case ex.Repeat(ex.Choice(ways), least, most) if most > 1 and any(
                type(way) is ex.Chars for way in ways
            ):
                return self._item(self._characters(ways, least, most))
            case ex.Repeat(item, least, most) if max(least, 0 if most == math.inf else most) > BLOCK:
                return self._body(_in_blocks(partial(ex.repeat, item), BLOCK, least, most))
            case ex.Repeat(ex.Chars() as item, least, most):
                return self._item(item) + _quantifier(least, most)
            case ex.Repeat(ex.Sequence() as item, 0, math.inf):
                return f"({self._item(item)})*"
            case ex.Repeat(item, least, most):
                return self._name(item, "r") + _quantifier(least, most)
        return self._item(expression)

    def _characters(self, ways: frozenset[Expression], least: int, most: float) -> Expression:
        """Repeat a character that may be escaped, without a rule that ends after each one.

        For a token that crosses the end of a rule, xgrammar is several hundred times slower.
        """
        spans = union(span for way in ways if isinstance(way, ex.Chars) for span in way.ranges)
        plain = ex.repeat(ex.chars(spans))
        others = ex.choice(way for way in ways if not isinstance(way, ex.Chars))

        def repeated(fewest: int, repeats: float) -> Expression:
            if repeats == math.inf:
                return ex.sequence(plain, ex.repeat(ex.sequence(others, plain)))
            return self._chain(ways, int(repeats), not fewest)

        return _in_blocks(repeated, CHAIN, least, most)

    def _make_chain(self, ways: frozenset[Expression], length: int, may_end: bool) -> Expression:
        if not length:
            return ex.EMPTY
        rest = self._chain(ways, length - 1, may_end)
        return ex.Rule(ex.choice([*(ex.sequence(way, rest) for way in ways), *[ex.EMPTY] * may_end]))

    def _item(self, expression: Expression) -> str:
        match expression:
            case ex.Chars(((first, last),)) if first == last:
                return _gbnf_literal(chr(first))
            case ex.Chars(ranges):
                return _gbnf_class(ranges)
            case ex.Literal(text):
                return _gbnf_literal(text)
            case ex.Sequence(items):
                return " ".join(map(self._item, items)) or '""'
            case ex.Repeat(ex.Chars() as item, 0, math.inf):
                return self._item(item) + "*"
        return self._name(expression, "r")


def _in_blocks(
    repeated: Callable[[int, float], Expression], size: int, least: int, most: float
) -> Expression:
    """A long repeat, made of whole blocks and a rest. `repeated` gives an exact or an optional short one."""
    block = repeated(size, size)
    blocks, rest = divmod(least, size)
    needed = ex.sequence(ex.repeat(block, blocks, blocks), repeated(rest, rest))
    if most == math.inf or most - least <= size:
        return ex.sequence(needed, repeated(0, most - least))
    blocks, rest = divmod(int(most) - least, size)
    shorter = ex.sequence(ex.repeat(block, 0, blocks - 1), repeated(0, size - 1))
    longest = ex.sequence(ex.repeat(block, blocks, blocks), repeated(0, rest))
    return ex.sequence(needed, ex.choice([shorter, longest]))


def _gbnf_class(ranges: Ranges) -> str:
    """A class that reaches the last character is written by what it lacks, which xgrammar runs faster."""
    lacking = complement(ranges)
    is_inverted = bool(lacking) and lacking[-1][1] < 0x80
    written = "[^" if is_inverted else "["
    for first, last in lacking if is_inverted else ranges:
        written += _gbnf_character(first, written[-4:], IN_A_CLASS)
        if last > first:
            written += "-" + _gbnf_character(last, "", IN_A_CLASS)
    return written + "]"


def _gbnf_literal(text: str) -> str:
    pieces = ['"']
    for character in text:
        pieces.append(_gbnf_character(ord(character), pieces[-1]))
    return "".join(pieces) + '"'


def _gbnf_character(code: int, before: str, special: str = "") -> str:
    r"""xgrammar's \x takes all the hexadecimal digits that follow, so those are escaped too."""
    character = chr(code)
    if character in '"\\\n\r\t':
        return json.dumps(character)[1:-1]
    would_join = before.startswith("\\x") and character in string.hexdigits
    if character.isprintable() and character not in special and not would_join:
        return character
    if code < 0x80:
        return f"\\x{code:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else character  # llguidance misreads \U.


class Lark(_Notation):
    """One object writes the parts of one grammar, and then gives all their rules."""

    def item(self, expression: Expression, prefix: str = "r") -> str:
        """The prefix is r in a rule, and T in a terminal, which is a regular expression."""
        match expression:
            case ex.Chars(ranges):
                spans = "".join(f"\\x{{{first:x}}}-\\x{{{last:x}}}" for first, last in ranges)
                return f"/[{spans}]/"
            case ex.Literal(text):
                return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
            case ex.Sequence(items):
                return " ".join(self.item(item, prefix) for item in items) or '""'
            case ex.Lexeme(regular):
                return self._name(regular, "T")
        return self._name(expression, prefix)

    def rules(self) -> list[str]:
        return [f"{self._name(*named)}: {self._body(*named)}" for named in self._named]  # The list grows.

    def _body(self, expression: Expression, prefix: str) -> str:
        match expression:
            case ex.Rule(inner):
                return self.item(inner) if isinstance(inner, ex.Rule) else self._body(inner, prefix)
            case ex.Choice(items):
                return " | ".join(self.item(item, prefix) for item in items) or "/[^\\s\\S]/"
            case ex.Both(items):
                return " & ".join(self._name(item, prefix) for item in items)
            case ex.Not(item):
                return f"/(?s:.*)/ & ~{self._name(item, prefix)}"
            case ex.Repeat(item, least, most):
                return f"({self.item(item, prefix)}){_quantifier(least, most)}"
        return self.item(expression, prefix)


def _quantifier(least: int, most: float) -> str:
    bounds = f"{{{least},{'' if most == math.inf else int(most)}}}"
    return {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(bounds, bounds)
