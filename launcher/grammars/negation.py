"""Says what breaks a schema, for `not`, `oneOf` and `if`.

The schemas that it makes are marked as derived: they add conditions, and say nothing of what the client
expects. They may have the keyword `text`, a regular expression that a string must match.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from launcher.grammars import expressions as ex
from launcher.grammars.patterns import parse_pattern
from launcher.grammars.schemas import TYPES, Keywords, Schema, is_number, target_of

DERIVED = "derived"
OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}


def derived(kind: str | None = None, **keywords: Any) -> Keywords:
    return {DERIVED: True, **({"type": [kind]} if kind else {}), **keywords}


def without_key(name: str) -> Keywords:
    return derived(properties={name: False})


def violations(schema: Keywords, root: Keywords) -> Iterator[Schema]:
    """Schemas whose values all break this one. Some ways to break it, such as by `format`, are left out."""
    for keyword, value in schema.items():
        match keyword:
            case "type":
                allowed = {*value, "integer", "number"} if {"integer", "number"} & set(value) else value
                yield derived(type=[kind for kind in TYPES if kind not in allowed])
            case "enum":
                yield from _other_values(value)
            case "pattern":
                yield derived("string", text=ex.negated(parse_pattern(value)))
            case "required":
                yield from (derived("object", properties={name: False}) for name in value)
            case "properties":
                for name, inner in value.items():
                    yield derived("object", required=[name], properties={name: {"not": inner}})
            case "prefixItems":
                yield from (_with_item(position, inner) for position, inner in enumerate(value))
            case "items":
                yield _with_item(len(schema.get("prefixItems", ())), value)
            case "contains" if schema.get("minContains") != 0:
                yield derived("array", items={"not": value})
            case "$ref":
                yield {"not": target_of(schema, root)}
            case "allOf":
                yield from ({"not": inner} for inner in value)
            case "anyOf" | "oneOf":
                yield {"allOf": [{"not": inner} for inner in value]}
            case "not":
                yield value
            case _:
                yield from _beyond_limit(keyword, value)


def _beyond_limit(keyword: str, limit: Any) -> Iterator[Keywords]:
    side, counted = keyword[:3], keyword[3:]
    if keyword in OPPOSITE_BOUNDS:
        yield derived("number") | {OPPOSITE_BOUNDS[keyword]: limit}
    elif counted in COUNTED_TYPES and side == "min":
        yield derived(COUNTED_TYPES[counted]) | {f"max{counted}": limit - 1}
    elif counted in COUNTED_TYPES:
        yield derived(COUNTED_TYPES[counted]) | {f"min{counted}": limit + 1}


def _with_item(position: int, broken: Schema) -> Keywords:
    return derived("array", prefixItems=[*[True] * position, {"not": broken}], minItems=position + 1)


def _other_values(values: list[Any]) -> Iterator[Keywords]:
    texts = ex.choice(ex.literal(value) for value in values if isinstance(value, str))
    numbers = sorted(set(filter(is_number, values)))
    words = [word for word in (None, True, False) if not any(value is word for value in values)]
    yield derived(type=["string", "array", "object", *["number"] * (not numbers)], text=ex.negated(texts))
    yield derived(enum=words)
    if numbers:
        yield derived("number", exclusiveMaximum=numbers[0])
        yield derived("number", exclusiveMinimum=numbers[-1])
    for low, high in pairwise(numbers):
        yield derived("number", exclusiveMinimum=low, exclusiveMaximum=high)
