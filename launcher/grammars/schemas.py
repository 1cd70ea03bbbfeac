"""Reads a client's JSON schema, of any draft, into the one form that the compiler and the validator take.

That form is draft 2020-12 without annotations. `const` is an `enum`, an `enum` lists only scalars, `type` is
a list, and each `$ref` is #/$defs/NUMBER.
"""

import re
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from launcher.grammars.formats import FORMATS
from launcher.grammars.limits import Budget, Unenforceable
from launcher.grammars.patterns import MOST_PATTERNS, parse_pattern

Keywords = dict[str, Any]
Schema = Keywords | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains".split()
ONE_SCHEMA = "items contains additionalProperties propertyNames not if then else".split()
SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
COMBINING = frozenset({"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"})
UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
LARGE_CLASS = re.compile(r"\\[wWpP]")
POSITION = re.compile("[0-9]{1,9}")
NEVER_HELD = ("$dynamicRef", "$recursiveRef")


def read_schema(given: Any, budget: Budget, is_lenient: bool = False) -> Keywords:
    """If it is lenient, a keyword that is invalid or cannot be held is left out, and not refused."""
    return _Reader(given, budget, is_lenient).read()


def target_of(schema: Keywords, root: Keywords) -> Schema:
    target: Schema = root["$defs"][schema["$ref"].removeprefix("#/$defs/")]
    return target


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 0 and value == int(value)


# What the value of each keyword must be.
SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(BOUNDS, ("a number", is_number)),
    **dict.fromkeys(COUNTS, ("a whole number that is not negative", _is_count)),
    **dict.fromkeys(ONE_SCHEMA, ("a schema", lambda value: isinstance(value, dict | bool))),
    **dict.fromkeys(SCHEMA_LISTS, ("a list of schemas", lambda value: isinstance(value, list))),
    **dict.fromkeys(SCHEMA_MAPS, ("an object of schemas", lambda value: isinstance(value, dict))),
    **dict.fromkeys(("$ref", "pattern", "format"), ("a string", lambda value: isinstance(value, str))),
    "type": (f"among {', '.join(TYPES)}", lambda value: _is_names(value) and set(value) <= set(TYPES)),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "required": ("a list of names", _is_names),
    "multipleOf": ("a number above 0", lambda value: is_number(value) and value > 0),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
}


class _Reader:
    def __init__(self, document: Any, budget: Budget, is_lenient: bool) -> None:
        self._document = document
        self._is_lenient = is_lenient
        self._budget = budget
        self._patterns: set[str] = set()
        self._named: dict[str, Any] = {}  # by $id, or by # and $anchor
        self._numbers: dict[int, int] = {}  # of the targets of references, by their identity
        self._targets: list[tuple[Any, Any, str]] = []  # each with its resource and its place

    def read(self) -> Keywords:
        self._find_names(self._document)
        root = self._schema(self._document, self._document, "#")
        definitions = {}
        for number, (target, resource, place) in enumerate(self._targets):  # The list grows meanwhile.
            definitions[str(number)] = self._schema(target, resource, place)
        return {**(root if isinstance(root, dict) else {"allOf": [root]}), "$defs": definitions}

    def _find_names(self, value: Any) -> None:
        if isinstance(value, dict):
            for keyword, prefix in (("$id", ""), ("$anchor", "#")):
                if isinstance(value.get(keyword), str):
                    self._named.setdefault(prefix + value[keyword].rstrip("#"), value)
            value = list(value.values())
        if isinstance(value, list):
            self._budget.spend(len(value), "its size")
            for item in value:
                self._find_names(item)

    def _schema(self, given: Any, resource: Any, place: str) -> Schema:
        """`resource` is the document, or the part of it with an $id, in which a pointer starts."""
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise Unenforceable(f"{place[:200]} must be a schema")
        self._budget.spend(4 + len(given), "its size")
        if isinstance(given.get("$id"), str) and not given["$id"].startswith("#"):
            resource = given
        schema = {}
        for keyword, value in _in_newest_draft(given).items():
            try:
                if keyword in NEVER_HELD or keyword in UNEVALUATED:
                    raise Unenforceable(f"{keyword} at {place[:200]} is not supported")
                if keyword in SHAPES and (keyword != "format" or str(value) in FORMATS):
                    schema[keyword] = self._value(keyword, value, resource, place)
            except Unenforceable:
                if not self._is_lenient or self._budget.left < 0:
                    raise
        return schema

    def _value(self, keyword: str, value: Any, resource: Any, place: str) -> Any:
        shape, has_shape = SHAPES[keyword]
        if not has_shape(value):
            raise Unenforceable(f"{keyword} at {place[:200]} must be {shape}")
        inner = f"{place[:200]}/{keyword}"
        if keyword in ("pattern", "patternProperties"):
            for pattern in [value] if keyword == "pattern" else value:
                self._check_pattern(pattern, f"{keyword} at {place[:200]}")
        if keyword == "$ref":
            return f"#/$defs/{self._number(value, resource)}"
        if keyword in ONE_SCHEMA:
            return self._schema(value, resource, inner)
        if keyword in SCHEMA_LISTS:
            return [self._schema(each, resource, f"{inner}/{at}") for at, each in enumerate(value)]
        if keyword in SCHEMA_MAPS:
            return {name: self._schema(each, resource, f"{inner}/{name}") for name, each in value.items()}
        return int(value) if keyword in COUNTS else value

    def _check_pattern(self, pattern: str, where: str) -> None:
        if pattern in self._patterns:
            return
        if len(self._patterns) == MOST_PATTERNS:
            raise Unenforceable(f"{where} is one of over {MOST_PATTERNS} different ones")
        self._budget.spend(4 * len(pattern) + 400 * len(LARGE_CLASS.findall(pattern)), "pattern")
        try:
            parse_pattern(pattern)
        except Unenforceable as error:
            raise Unenforceable(f"{where}: {error}") from None
        self._patterns.add(pattern)

    def _number(self, reference: str, resource: Any) -> int:
        target = self._named.get(reference)
        if target is None:
            address, _, pointer = reference.partition("#")
            if address and address not in self._named:
                raise Unenforceable(f"$ref {reference[:200]} is outside the schema, and is never fetched")
            resource = self._named[address] if address else resource
            target = _pointed_at(resource, pointer, reference)
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append((target, resource, reference))
        return self._numbers[id(target)]


def _pointed_at(resource: Any, pointer: str, reference: str) -> Schema:
    anchor, *steps = unquote(pointer).split("/")
    target = None if anchor else resource
    for step in steps:
        if isinstance(target, list) and POSITION.fullmatch(step) and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            target = None
    if not isinstance(target, dict | bool):
        raise Unenforceable(f"$ref {reference[:200]} points at no schema")
    return target


def _in_newest_draft(given: Keywords) -> Keywords:
    """The same schema with fewer kinds of keywords. Its subschemas are not touched."""
    schema = {keyword: value for keyword, value in given.items() if value is not None}
    more: list[Keywords] = []
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    for keyword, plain in UNEVALUATED.items():
        if keyword in schema and not schema.keys() & {*COMBINING, "contains"}:
            schema.setdefault(plain, schema.pop(keyword))
    for keyword in ("dependencies", "dependentRequired"):
        if isinstance(schema.get(keyword), dict):
            needs = {
                name: {"required": need} if isinstance(need, list) else need
                for name, need in schema[keyword].items()
            }
            more.append({"dependentSchemas": needs})
    if "const" in given and "enum" in schema:
        more.append({"enum": [given["const"]]})
    elif "const" in given:
        schema["enum"] = [given["const"]]
    values = schema.get("enum")
    if isinstance(values, list) and any(isinstance(value, list | dict) for value in values):
        more.append({"anyOf": list(map(_only, schema.pop("enum")))})
    if more and isinstance(schema.get("allOf", []), list):
        schema["allOf"] = [*schema.get("allOf", []), *more]
    return schema


def _only(value: Any) -> Keywords:
    """The schema that allows this one value."""
    if isinstance(value, list):
        return {
            "type": "array",
            "prefixItems": list(map(_only, value)),
            "items": False,
            "minItems": len(value),
        }
    if isinstance(value, dict):
        members = {name: _only(each) for name, each in value.items()}
        return {
            "type": "object",
            "properties": members,
            "required": list(value),
            "additionalProperties": False,
        }
    return {"enum": [value]}
