"""The normal form of a schema: a list of cases, in each of which only plain keywords must all hold.

`$ref`, `allOf`, `anyOf`, `oneOf`, `not` and `if` are multiplied out, with the keywords beside them. The
schemas of items and properties are left as they are until they are asked for, so recursion costs nothing.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from typing import Any

from launcher.grammars import expressions as ex
from launcher.grammars.automata import Automata
from launcher.grammars.formats import FORMATS
from launcher.grammars.limits import Budget, Unenforceable
from launcher.grammars.negation import DERIVED, derived, violations, without_key
from launcher.grammars.patterns import parse_pattern
from launcher.grammars.schemas import BOUNDS, TYPES, Keywords, Schema, is_number, target_of

DEEPEST_PROOF = 3  # levels of properties in which a reason is sought why two branches exclude each other
# The keywords that show which type a schema without `type` is meant for.
HINTS = {
    "object": "properties required additionalProperties patternProperties propertyNames minProperties "
    "maxProperties dependentSchemas".split(),
    "array": "items prefixItems minItems maxItems contains uniqueItems".split(),
    "string": "pattern format minLength maxLength".split(),
    "number": [*BOUNDS, "multipleOf"],
}


class Cycle(Unenforceable):
    pass


def exact(number: float) -> Fraction:
    """The number as the client wrote it, in decimal."""
    return Fraction(repr(number))


class Case:
    """The schemas whose plain keywords a value must all keep."""

    def __init__(self, parts: Iterable[Keywords], automata: Automata) -> None:
        self.parts = tuple({id(part): part for part in parts}.values())
        self._automata = automata

    def plus(self, *parts: Keywords) -> "Case":
        return Case((*self.parts, *parts), self._automata)

    def every(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def states(self, keyword: str) -> bool:
        """Whether the client wrote this keyword."""
        return any(keyword in part and DERIVED not in part for part in self.parts)

    def counts(self, noun: str) -> tuple[int, float]:
        """The least and the most of Length, Items or Properties."""
        return max(self.every(f"min{noun}"), default=0), min(self.every(f"max{noun}"), default=math.inf)

    @cached_property
    def types(self) -> set[str]:
        allowed = set(TYPES)
        for kinds in self.every("type"):
            allowed &= {*kinds, "integer"} if "number" in kinds else set(kinds)
        return allowed

    @property
    def expected_types(self) -> set[str]:
        """The types to write. `properties` without `type` allows a string, but means an object."""
        types = self.types - {"integer"} if "number" in self.types else self.types
        if self.states("type"):
            return types
        return {kind for kind in types if any(map(self.states, HINTS.get(kind, ())))} or types

    @cached_property
    def values(self) -> list[Any] | None:
        """The values of `enum` that keep the other keywords too. None if there is no `enum`."""
        lists = [{_identity(value): value for value in values} for values in self.every("enum")]
        if not lists:
            return None
        shared = [value for key, value in lists[0].items() if all(key in other for other in lists)]
        return list(filter(self._allows, shared))

    @cached_property
    def text(self) -> ex.Expression:
        """What a string must match, apart from its length."""
        patterns = [parse_pattern(pattern) for pattern in self.every("pattern")]
        formats = [parse_pattern(FORMATS[name], True) for name in self.every("format")]
        return ex.both([*patterns, *formats, *self.every("text")])

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.every("required") for name in names)

    @cached_property
    def keys(self) -> list[str]:
        """The keys that the schemas name, in their order."""
        listed = [name for properties in self.every("properties") for name in properties]
        return list(dict.fromkeys([*listed, *self.required]))

    def of_key(self, name: str) -> list[Schema]:
        schemas = []
        for part in self.parts:
            own = [part["properties"][name]] if name in part.get("properties", ()) else []
            for pattern, inner in part.get("patternProperties", {}).items():
                if self._automata.matches(parse_pattern(pattern), name):
                    own.append(inner)
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def of_item(self, position: int) -> list[Schema]:
        return [
            part["prefixItems"][position]
            if position < len(part.get("prefixItems", ()))
            else part.get("items", True)
            for part in self.parts
        ]

    def _allows(self, value: Any) -> bool:
        if isinstance(value, str):
            least, most = self.counts("Length")
            is_fitting = "string" in self.types and least <= len(value) <= most
            return is_fitting and self._automata.matches(self.text, value)
        if not is_number(value):
            return {type(None): "null", bool: "boolean"}.get(type(value)) in self.types
        return (
            ("integer" if value == int(value) else "number") in self.types
            and all(value >= bound for bound in self.every("minimum"))
            and all(value <= bound for bound in self.every("maximum"))
            and all(value > bound for bound in self.every("exclusiveMinimum"))
            and all(value < bound for bound in self.every("exclusiveMaximum"))
            and all(exact(value) % exact(step) == 0 for step in self.every("multipleOf"))
        )


class Cases:
    """Finds the cases of the schemas in one document."""

    def __init__(self, root: Keywords, automata: Automata, budget: Budget) -> None:
        self._root = root
        self._budget = budget
        self._anything = Case((), automata)
        self._known: dict[int, tuple[Schema, list[Case]]] = {}  # The schema is kept, so that its id is.
        self._violations: dict[int, list[Schema]] = {}
        self._open: set[int] = set()

    def of_all(self, schemas: Iterable[Schema]) -> list[Case]:
        cases = [self._anything]
        for schema in schemas:
            cases = self._product(cases, self._of(schema), "allOf")
        return cases

    def _of(self, schema: Schema) -> list[Case]:
        if isinstance(schema, bool) or not schema:
            return [] if schema is False else [self._anything]
        if id(schema) in self._open:
            raise Cycle("$ref leads back to itself")
        if id(schema) not in self._known:
            self._open.add(id(schema))
            try:
                cases = [self._anything.plus(schema)]
                for keyword, factor in self._factors(schema):
                    cases = self._product(cases, factor, keyword)
                if "oneOf" in schema:
                    cases = self._exactly_one(cases, schema["oneOf"])
                self._known[id(schema)] = (schema, cases)
            finally:
                self._open.remove(id(schema))
        return self._known[id(schema)][1]

    def _factors(self, schema: Keywords) -> Iterator[tuple[str, list[Case]]]:
        if "$ref" in schema:
            yield "$ref", self._of(target_of(schema, self._root))
        for inner in schema.get("allOf", ()):
            yield "allOf", self._of(inner)
        if "anyOf" in schema:
            yield "anyOf", [case for inner in schema["anyOf"] for case in self._of(inner)]
        if "not" in schema:
            yield "not", self._breaking(schema["not"])
        if "if" in schema:
            kept = self.of_all([schema["if"], schema.get("then", True)])
            broken = self._product(self._breaking(schema["if"]), self._of(schema.get("else", True)), "if")
            yield "if", kept + broken
        for name, inner in schema.get("dependentSchemas", {}).items():
            present = self.of_all([derived(required=[name]), inner])
            yield "dependentSchemas", [*present, self._anything.plus(without_key(name))]

    def _product(self, cases: list[Case], others: list[Case], keyword: str) -> list[Case]:
        product = []
        for case in cases:
            for other in others:
                self._budget.spend(2 + len(case.parts) + len(other.parts), keyword)
                merged = case.plus(*other.parts)
                self._budget.spend(2 * sum(map(len, merged.every("enum"))), "enum")
                if merged.types and merged.values != []:
                    product.append(merged)
        return product

    def _breaking(self, schema: Schema) -> list[Case]:
        if isinstance(schema, bool):
            return self._of(not schema)
        if id(schema) not in self._violations:
            self._violations[id(schema)] = list(violations(schema, self._root))
        return [case for inner in self._violations[id(schema)] for case in self._of(inner)]

    def _exactly_one(self, outer: list[Case], branches: list[Schema]) -> list[Case]:
        inner = [case for branch in branches for case in self._of(branch)]
        listed = [_identity(value) for case in inner for value in case.values or ()]
        are_distinct = len(set(listed)) == len(listed)
        if are_distinct and all(case.values for case in inner):  # as in an enum with titles
            return self._product(outer, inner, "oneOf")
        found = []
        for position, branch in enumerate(branches):
            cases = self._product(outer, self._of(branch), "oneOf")
            for other in branches[:position] + branches[position + 1 :]:
                cases = [each for case in cases for each in self._without(case, other)]
            found += cases
        return found

    def _without(self, case: Case, other: Schema) -> list[Case]:
        """The values of a case that break another schema."""
        shared = self._product([case], self._of(other), "oneOf")
        overlaps = [each for each in shared if not self._is_impossible(each, DEEPEST_PROOF)]
        if not overlaps:
            return [case]
        if case.types == {"object"}:
            for name in overlaps[0].required:
                if name not in case.keys and all(name in each.required for each in overlaps):
                    return [case.plus(without_key(name))]
        breaking = self._product([case], self._breaking(other), "oneOf")
        return [each for each in breaking if not self._is_impossible(each, 1)]

    def _is_impossible(self, case: Case, depth: int) -> bool:
        """Whether a required key can have no value. False may also mean that this is not known."""
        if case.types != {"object"} or not depth:
            return False
        for name in case.required:
            with suppress(Cycle):
                if all(self._is_impossible(each, depth - 1) for each in self.of_all(case.of_key(name))):
                    return True
        return False


def _identity(value: Any) -> tuple[bool, Any]:
    """In JSON, 1 equals 1.0 but not true."""
    return isinstance(value, bool), value
