"""The expressions that a grammar is made of: regular ones, with intersection and complement, and rules.

Make them with the functions here. Those simplify, and give equal expressions one identity.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from launcher.grammars.characters import UNICODE, Ranges, listed


class Expression:
    @cached_property
    def is_nullable(self) -> bool:
        """Whether it matches the empty text."""
        match self:
            case Sequence(items) | Both(items):
                return all(item.is_nullable for item in items)
            case Choice(items):
                return any(item.is_nullable for item in items)
            case Repeat(item, least):
                return least == 0 or item.is_nullable
            case Not(item):
                return not item.is_nullable
        return False

    @property
    def children(self) -> "Iterable[Expression]":
        match self:
            case Sequence(items) | Choice(items) | Both(items):
                return items
            case Repeat(item) | Not(item) | Lexeme(_, item):
                return [item]
        return []


@dataclass(frozen=True, eq=False)
class Chars(Expression):
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    text: str


@dataclass(frozen=True, eq=False)
class Sequence(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Choice(Expression):
    items: frozenset[Expression]


@dataclass(frozen=True, eq=False)
class Both(Expression):
    items: frozenset[Expression]


@dataclass(frozen=True, eq=False)
class Not(Expression):
    item: Expression


@dataclass(frozen=True, eq=False)
class Repeat(Expression):
    item: Expression
    least: int
    most: float  # a whole number, or infinity


@dataclass(eq=False, repr=False)
class Rule(Expression):
    """Its body is set later, so that rules can refer to each other."""

    body: Expression


@dataclass(frozen=True, eq=False)
class Lexeme(Expression):
    """A piece of text in two equal forms: one regular expression, and one without `Both` and `Not`."""

    regular: Expression
    expanded: Expression


E = TypeVar("E", bound=Expression)
_made: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def _make(kind: type[E], *fields: Any) -> E:
    key = (kind, *map(_weak_key, fields))
    made: E | None = _made.get(key)
    if made is None:
        made = _made[key] = kind(*fields)
    return made


def _weak_key(field: Any) -> Any:
    """A key that held an expression itself would keep a recursive grammar alive for ever."""
    if isinstance(field, tuple | frozenset) and isinstance(next(iter(field), None), Expression):
        return type(field)(map(id, field))
    return id(field) if isinstance(field, Expression) else field


EMPTY: Expression = _make(Sequence, ())  # matches the empty text
NOTHING: Expression = _make(Choice, frozenset())  # matches no text


def chars(ranges: Ranges) -> Expression:
    return _make(Chars, ranges) if ranges else NOTHING


def one_of(characters: str) -> Expression:
    return chars(listed(characters))


def literal(text: str) -> Expression:
    return _make(Literal, text) if text else EMPTY


def sequence(*parts: Expression) -> Expression:
    items: list[Expression] = []
    for part in parts:
        if part is NOTHING:
            return NOTHING
        items += part.items if isinstance(part, Sequence) else [part]
    return items[0] if len(items) == 1 else _make(Sequence, tuple(items))


def choice(parts: Iterable[Expression]) -> Expression:
    items: set[Expression] = set()
    for part in parts:
        items.update(part.items if isinstance(part, Choice) else [part])
    if ANY_TEXT in items:
        return ANY_TEXT
    return items.pop() if len(items) == 1 else _make(Choice, frozenset(items))


def both(parts: Iterable[Expression]) -> Expression:
    items: set[Expression] = set()
    for part in parts:
        items.update(part.items if isinstance(part, Both) else [part])
    items.discard(ANY_TEXT)
    if NOTHING in items:
        return NOTHING
    if EMPTY in items:
        return EMPTY if all(item.is_nullable for item in items) else NOTHING
    if not items:
        return ANY_TEXT
    return items.pop() if len(items) == 1 else _make(Both, frozenset(items))


def negated(item: Expression) -> Expression:
    if item is NOTHING:
        return ANY_TEXT
    return NOTHING if item is ANY_TEXT else _make(Not, item)


def repeat(item: Expression, least: int = 0, most: float = math.inf) -> Expression:
    if least > most:
        return NOTHING
    if item is NOTHING:
        return NOTHING if least else EMPTY
    if most == 0 or item is EMPTY:
        return EMPTY
    if least == most == 1:
        return item
    return _make(Repeat, item, 0 if item.is_nullable else least, most)


def optional(item: Expression) -> Expression:
    return repeat(item, 0, 1)


ANY_CHARACTER = chars(UNICODE)
ANY_TEXT = repeat(ANY_CHARACTER)
