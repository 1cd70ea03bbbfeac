"""The grammar of the JSON values that keep a schema."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

from launcher.grammars import expressions as ex
from launcher.grammars.automata import Automata
from launcher.grammars.cases import HINTS, Case, Cases
from launcher.grammars.expressions import Expression, Rule
from launcher.grammars.limits import MOST_REPEATS, Budget, Unenforceable
from launcher.grammars.numbers import number
from launcher.grammars.patterns import parse_pattern
from launcher.grammars.rules import Rules
from launcher.grammars.schemas import Keywords, Schema
from launcher.grammars.texts import Texts

MOST_UNIQUE_VALUES = 10  # The grammar has a rule for each subset of them.
LONGEST_CHAIN = 100  # of rules that begin with each other; llama.cpp refuses 256
# Left free, a model can write white space until its tokens run out.
_GAP = ex.choice([ex.one_of(" "), ex.sequence(ex.one_of("\n"), ex.repeat(ex.one_of(" \t"), 0, 32))])
LIMITING = {"type", "enum", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}.union(*HINTS.values())


class JsonValues:
    def __init__(self, root: Keywords, budget: Budget) -> None:
        self._root = root
        self._budget = budget
        self._automata = Automata(budget)
        self._cases = Cases(root, self._automata, budget)
        self._rules = Rules(budget)
        self._texts = Texts(self._rules, self._automata, budget)
        self._space = self._rules.rule("space", "type", lambda: ex.optional(ex.Lexeme(_GAP, _GAP)))
        self._comma = ex.sequence(ex.one_of(","), self._space)
        self._values: dict[Rule, Sequence[Schema]] = {}

    def compile(self) -> Rule:
        start = self._value([self._root])
        self._rules.finish()
        if start.body is ex.NOTHING:
            raise Unenforceable(f"no value can be written that keeps {self._contradiction()}")
        return start

    def _contradiction(self) -> str:
        """The keywords of the innermost schema that has no value."""
        keywords: set[str] = set()
        for rule, schemas in self._values.items():
            if rule.body is ex.NOTHING:
                parts = [part for case in self._cases.of_all(schemas) for part in case.parts]
                found = {name for part in (*schemas, *parts) if isinstance(part, dict) for name in part}
                keywords = (found & LIMITING) or keywords
        return ", ".join(sorted(keywords)) or "it"

    def _value(self, schemas: Sequence[Schema]) -> Rule:
        limiting = [schema for schema in schemas if schema is not True and schema != {}]

        def write() -> Expression:
            return ex.choice(way for case in self._cases.of_all(limiting) for way in self._ways(case))

        rule = self._rules.rule(frozenset(map(id, limiting)), "its size", write)
        self._values.setdefault(rule, limiting)
        return rule

    def _ways(self, case: Case) -> Iterator[Expression]:
        if case.values is not None:
            yield self._listed(case.values)
            return
        for kind in case.expected_types:
            match kind:
                case "null":
                    yield self._listed([None])
                case "boolean":
                    yield self._listed([True, False])
                case "integer" | "number":
                    yield number(case, kind == "integer", self._rules)
                case "string":
                    yield self._texts.quoted(self._string(case))
                case "array":
                    yield self._once(case, "items", self._array)
                case "object":
                    yield self._once(case, "properties", self._object)

    def _once(self, case: Case, keyword: str, write: Callable[[Case], Expression]) -> Rule:
        """One rule for a container, however many references lead to it."""
        parts = [part for part in case.parts if part.keys() != {"$ref"}]
        return self._rules.rule((keyword, *map(id, parts)), keyword, partial(write, case))

    def _listed(self, values: list[Any]) -> Expression:
        """Numbers are spelt by characters, as all others are: llguidance's lexer takes the longest match."""
        self._budget.spend(len(values), "enum")
        others = [json.dumps(value) for value in values if not isinstance(value, str)]
        ways = [ex.sequence(*map(ex.one_of, text)) for text in others]
        if texts := [ex.literal(value) for value in values if isinstance(value, str)]:
            ways.append(self._texts.quoted(ex.choice(texts)))
        return ex.choice(ways)

    def _string(self, case: Case) -> Expression:
        if "string" not in case.types:
            return ex.NOTHING
        if case.values is not None:
            return ex.choice(ex.literal(value) for value in case.values if isinstance(value, str))
        return self._texts.with_length(case.text, *case.counts("Length"))

    def _array(self, case: Case) -> Expression:
        least, most = case.counts("Items")
        if least > MOST_REPEATS:
            raise Unenforceable(f"minItems is over {MOST_REPEATS}")
        if most > MOST_REPEATS:
            most = math.inf
        items = self._unique_items if any(case.every("uniqueItems")) and most > 1 else self._items
        return ex.sequence(ex.one_of("["), self._space, items(case, least, most))

    def _close(self, bracket: str, is_empty: bool) -> Expression:
        return ex.sequence(ex.EMPTY if is_empty else self._space, ex.one_of(bracket))

    def _items(self, case: Case, least: int, most: float) -> Expression:
        fixed = max([1, *map(len, case.every("prefixItems"))])
        wanted, fewest = _contained(case)
        name = object()

        def from_position(position: int, missing: int) -> Expression:
            """`missing` items must still keep `contains`."""
            if position >= fixed and not missing:
                item = ex.sequence(self._comma, self._value(case.of_item(position)))
                more = ex.repeat(item, max(0, least - position), most - position)
                return ex.sequence(more, self._close("]", is_empty=False))
            if most == math.inf:
                position = min(position, max(fixed, least))
            keyword = "contains" if missing else "prefixItems"
            return self._rules.rule((name, position, missing), keyword, partial(write, position, missing))

        def write(position: int, missing: int) -> Expression:
            ways = [self._close("]", not position)] * (position >= least and not missing)
            if position < most:
                comma = self._comma if position else ex.EMPTY
                schemas = case.of_item(position)
                ways.append(ex.sequence(comma, self._value(schemas), from_position(position + 1, missing)))
                if missing:
                    rest = from_position(position + 1, missing - 1)
                    ways.append(ex.sequence(comma, self._value([*schemas, *wanted]), rest))
            return ex.choice(ways)

        return from_position(0, fewest)

    def _unique_items(self, case: Case, least: int, most: float) -> Expression:
        found = {}
        for each in self._cases.of_all(case.of_item(0)):
            values = [True, False] if each.values is None and each.types == {"boolean"} else each.values
            if values is None or case.every("prefixItems") or case.every("contains"):
                raise Unenforceable("uniqueItems is held only if all items are from one enum")
            found.update({(isinstance(value, bool), value): self._listed([value]) for value in values})
        if len(found) > MOST_UNIQUE_VALUES:
            raise Unenforceable(f"uniqueItems is held only for an enum of up to {MOST_UNIQUE_VALUES} values")
        name = object()

        def from_unused(unused: frozenset[Expression]) -> Expression:
            return self._rules.rule((name, unused), "uniqueItems", partial(write, unused))

        def write(unused: frozenset[Expression]) -> Expression:
            written = len(found) - len(unused)
            comma = self._comma if written else ex.EMPTY
            ways = [self._close("]", not written)] * (written >= least)
            if written < most:
                ways += [ex.sequence(comma, item, from_unused(unused - {item})) for item in unused]
            return ex.choice(ways)

        return from_unused(frozenset(found.values()))

    def _object(self, case: Case) -> Expression:
        """The named keys come in the schema's order, and any others after them."""
        least, most = case.counts("Properties")
        if most > MOST_REPEATS:
            most = math.inf
        names = ex.choice(map(self._string, self._cases.of_all(case.every("propertyNames"))))
        keys = [key for key in case.keys if self._automata.matches(names, key)]
        if case.required.keys() - set(keys) or least > most:
            return ex.NOTHING
        members = [self._member(ex.literal(key), case.of_key(key)) for key in keys]
        other = self._other_member(case, names)
        if other is not ex.NOTHING and least > len(keys) + 1:
            raise Unenforceable(
                "minProperties needs several keys that are not named, which could be the same"
            )
        stride = 1 + len(keys) // LONGEST_CHAIN
        name = object()

        def from_key(position: int, written: int) -> Expression:
            if most >= len(keys) + MOST_REPEATS:
                written = min(written, max(least, 1))
            return self._rules.rule(
                (name, position, written), "properties", partial(write, position, written)
            )

        def write(start: int, written: int) -> Expression:
            comma = self._comma if written else ex.EMPTY
            ways: list[Expression] = []
            for position in count(start):
                if position == len(keys):
                    return ex.choice([*ways, self._last_members(other, written, least, most)])
                if written < most:
                    ways.append(ex.sequence(comma, members[position], from_key(position + 1, written + 1)))
                if keys[position] in case.required:
                    break
                if (position + 1) % stride == 0:
                    return ex.choice([*ways, from_key(position + 1, written)])
            return ex.choice(ways)

        return ex.sequence(ex.one_of("{"), self._space, from_key(0, 0))

    def _last_members(self, other: Expression, written: int, least: int, most: float) -> Expression:
        ways = [self._close("}", not written)] * (written >= least)
        if least - 1 <= written < most:
            more = ex.repeat(ex.sequence(self._comma, other), 0, most - written - 1)
            comma = self._comma if written else ex.EMPTY
            ways.append(ex.sequence(comma, other, more, self._close("}", is_empty=False)))
        return ex.choice(ways)

    def _member(self, key: Expression, schemas: Sequence[Schema]) -> Expression:
        self._budget.spend(len(schemas), "properties")
        if key is ex.NOTHING or any(schema is False for schema in schemas):
            return ex.NOTHING
        return ex.sequence(self._texts.quoted(key), ex.one_of(":"), self._space, self._value(schemas))

    def _other_member(self, case: Case, names: Expression) -> Expression:
        """A member whose key is not named. As on hosted APIs, a model may not invent keys unless invited."""
        unnamed = ex.both([names, ex.negated(ex.choice(map(ex.literal, case.keys)))])
        patterns = list(dict.fromkeys(each for table in case.every("patternProperties") for each in table))
        self._budget.spend(len(patterns) ** 2, "patternProperties")
        is_closed = case.states("properties") or case.states("patternProperties")
        is_invited = case.states("additionalProperties") or case.counts("Properties")[0] > len(case.keys)
        ways = []
        for own in [*patterns, *[None] * (is_invited or not is_closed)]:
            others = [ex.negated(parse_pattern(pattern)) for pattern in patterns if pattern != own]
            key = ex.both([unnamed, *others, ex.ANY_TEXT if own is None else parse_pattern(own)])
            schemas = [
                part.get("patternProperties", {}).get(own, part.get("additionalProperties", True))
                for part in case.parts
            ]
            ways.append(self._member(key, schemas))
        return ex.choice(ways)


def _contained(case: Case) -> tuple[list[Schema], int]:
    """What some items must keep, and how many of them."""
    parts = [part for part in case.parts if "contains" in part]
    if any("maxContains" in part for part in parts):
        raise Unenforceable("maxContains is not supported")
    fewest = max((part.get("minContains", 1) for part in parts), default=0)
    return [part["contains"] for part in parts], fewest
