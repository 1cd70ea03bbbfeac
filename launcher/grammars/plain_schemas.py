"""Rewrites a tool's schema in the few keywords that every engine's own converter reads rightly.

An engine writes the grammar of a call itself, since that depends on the model's format.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from launcher.grammars import expressions as ex
from launcher.grammars.automata import Automata, descendants
from launcher.grammars.cases import Case, Cases
from launcher.grammars.characters import intersection
from launcher.grammars.compiler import ANY_OBJECT, arguments_schema
from launcher.grammars.limits import MOST_STEPS, Budget, Unenforceable
from launcher.grammars.memo import SchemaMemo
from launcher.grammars.schemas import BOUNDS, TYPES, Keywords, Schema, read_schema
from launcher.grammars.texts import ESCAPED, is_plain

STEPS_FOR_ALL_TOOLS = 2 * MOST_STEPS
LARGEST_COUNT = 200  # Converters refuse large ones, or take long.
LONGEST_PATTERN = 2000
DEEPEST = 12
ALWAYS_HELD = {"type", "enum", "properties", "required", "additionalProperties", "items", "anyOf", "allOf"}
ALWAYS_HELD |= {"$ref", "$defs"}


@dataclass(frozen=True)
class PlainSchema:
    schema: Keywords
    is_exact: bool  # False: a converter's grammar for it may allow what the client's schema does not

    @property
    def is_exact_in_xml(self) -> bool:
        """Formats that write each argument in an element of its own leave a string free."""
        properties = self.schema.get("properties")
        ways = [way for each in (properties or {}).values() for way in each.get("anyOf", [each])]
        has_choice = any(isinstance(value, str) for way in ways for value in way.get("enum", ()))
        return self.is_exact and properties is not None and not has_choice


def plain_arguments(functions: Sequence[Mapping[str, Any]]) -> list[PlainSchema]:
    """The plain schema of each tool. None is refused: at worst, it allows any object."""
    budget = Budget(STEPS_FOR_ALL_TOOLS)
    found = [PlainSchema(ANY_OBJECT, False)] * len(functions)
    for position, function in enumerate(functions):
        with suppress(Unenforceable):
            found[position] = plain_schema(arguments_schema(function), budget)
    return found


@SchemaMemo
def plain_schema(given: Mapping[str, Any], budget: Budget) -> PlainSchema:
    root = read_schema(given, budget, is_lenient=True)
    writer = _Writer(root, budget)
    schema = writer.value([root])
    if "anyOf" in schema and "properties" in root:  # Formats with an element for each argument need them.
        own: Keywords = {
            keyword: root[keyword] for keyword in ("type", "properties", "required") if keyword in root
        }
        return PlainSchema(writer.value([own]), False)
    return PlainSchema(schema or ANY_OBJECT, writer.is_exact and bool(schema))


class _Writer:
    def __init__(self, root: Keywords, budget: Budget) -> None:
        self._budget = budget
        self._cases = Cases(root, Automata(budget), budget)
        self._open: list[set[int]] = []  # the schemas around the one that is being written
        self.is_exact = True

    def value(self, schemas: Sequence[Schema]) -> Keywords:
        """References are written out. Where one would repeat, only its types are kept."""
        cases = self._cases.of_all(schemas)
        parts = {id(part) for case in cases for part in case.parts}
        if not cases or parts in self._open or len(self._open) > DEEPEST:
            self.is_exact = False
            kinds = [{"type": kind} for kind in TYPES if any(kind in case.expected_types for case in cases)]
            return {"anyOf": kinds} if len(kinds) > 1 else next(iter(kinds), {})
        if any(not case.parts for case in cases):
            return {}
        self._open.append(parts)
        ways = [way for case in cases for way in self._ways(case)]
        self._open.pop()
        return ways[0] if len(ways) == 1 else {"anyOf": ways}

    def _ways(self, case: Case) -> list[Keywords]:
        self._budget.spend(20 + len(case.values or ()), "its size")
        self.is_exact &= all(part.keys() <= ALWAYS_HELD for part in case.parts)
        if case.values is not None:
            names = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
            listed = {
                name: [each for each in case.values if type(each) is kind] for kind, name in names.items()
            }
            return [{"type": name, "enum": values} for name, values in listed.items() if values]
        return [{"type": kind, **self._limits(case, kind)} for kind in TYPES if kind in case.expected_types]

    def _limits(self, case: Case, kind: str) -> Keywords:
        match kind:
            case "integer" | "number":
                return _bounds(case, kind == "integer")
            case "string":
                self._budget.spend(len(descendants(case.text)), "pattern")
                pattern = _portable_pattern(case.text)
                # No lengths: with them, xgrammar allows no escape, and so no quote or new line.
                return {"pattern": f"^{pattern}$"} if pattern else {}
            case "array":
                return self._array(case)
            case "object":
                return self._object(case)
        return {}

    def _array(self, case: Case) -> Keywords:
        fixed = max(map(len, case.every("prefixItems")), default=0)
        if not fixed:
            return {"items": self.value(case.of_item(0)), **_item_counts(case)}
        least, most = case.counts("Items")
        if least != fixed or (most > fixed and self._cases.of_all(case.of_item(fixed))):
            return {"items": {}, **_item_counts(case)}
        items = [self.value(case.of_item(position)) for position in range(fixed)]
        return {"prefixItems": items, "minItems": fixed, "maxItems": fixed}

    def _object(self, case: Case) -> Keywords:
        keys = [key for key in case.keys if key in case.required or self._cases.of_all(case.of_key(key))]
        properties = {key: self.value(case.of_key(key)) for key in keys}
        others = case.every("additionalProperties")
        is_closed = any(schema is False for schema in others) or (case.states("properties") and not others)
        rest: Schema = True
        if not case.every("patternProperties"):
            rest = False if is_closed else self.value(others) or True
        self.is_exact &= rest is False or not keys  # llama.cpp lets a named key come again as another.
        if not keys and rest is not False:
            return {"additionalProperties": rest}
        return {"properties": properties, "required": list(case.required), "additionalProperties": rest}


def _item_counts(case: Case) -> Keywords:
    least, most = case.counts("Items")
    counts = {"minItems": least, "maxItems": most}
    return {
        keyword: count for keyword, count in counts.items() if 0 < count <= LARGEST_COUNT and least <= most
    }


def _bounds(case: Case, is_integer: bool) -> Keywords:
    low, high, above, below = (case.every(keyword) for keyword in BOUNDS)
    if is_integer:
        low = [*map(math.ceil, low), *(math.floor(bound) + 1 for bound in above)]
        high = [*map(math.floor, high), *(math.ceil(bound) - 1 for bound in below)]
    else:
        low, high = low + above, high + below
    bounds = {"minimum": max(low, default=-math.inf), "maximum": min(high, default=math.inf)}
    if bounds["minimum"] > bounds["maximum"]:
        return {}
    return {keyword: bound for keyword, bound in bounds.items() if abs(bound) < 2**31}


def _portable_pattern(text: ex.Expression) -> str | None:
    """Converters match a pattern against JSON's spelling, so it must be of characters that need no escape."""
    nodes = descendants(text)
    if len(nodes) > LARGEST_COUNT or not is_plain(text) or ex.NOTHING in nodes or ex.EMPTY in nodes:
        return None
    for node in nodes:
        if isinstance(node, ex.Chars) and (node.ranges[-1][1] > 0x7F or intersection(node.ranges, ESCAPED)):
            return None
        if (
            isinstance(node, ex.Repeat)
            and max(node.least, node.most) > LARGEST_COUNT
            and node.most < math.inf
        ):
            return None

    @cache
    def written(node: ex.Expression) -> str:
        """Cut where it is too long: parts that the expression shares could double it again and again."""
        match node:
            case ex.Chars(ranges):
                pattern = "[" + "".join(f"\\x{first:02x}-\\x{last:02x}" for first, last in ranges) + "]"
            case ex.Repeat(item, least, most):
                pattern = (
                    f"({written(item)}){{{min(least, LARGEST_COUNT)},{'' if most == math.inf else most}}}"
                )
            case ex.Choice(items):
                pattern = "(" + "|".join(sorted(map(written, items))) + ")"
            case _:
                pattern = "".join(map(written, node.children))
        return pattern[:LONGEST_PATTERN]

    return written(text) if len(written(text)) < LONGEST_PATTERN else None
