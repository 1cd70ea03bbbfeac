"""The grammars of schemas and regexes, judged by llguidance with one token for each byte."""

import datetime
import decimal
import enum
import json
import random
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from openai.lib._pydantic import to_strict_json_schema
from support.byte_grammars import accepts, as_lark, random_text
from support.random_schemas import PATTERNS, Judge, RandomSchemas, fault

from launcher.gateway.checks import validator
from launcher.grammars.automata import Automata
from launcher.grammars.compiler import compile_answer, compile_schema
from launcher.grammars.limits import Budget, Unenforceable
from launcher.grammars.patterns import parse_pattern
from launcher.grammars.plain_schemas import plain_arguments


def lark_of(schema):
    return as_lark(compile_schema(schema).grammar)


def allows(schema, value):
    return accepts(lark_of(schema), json.dumps(value, ensure_ascii=False))


def test_a_grammar_writes_only_what_keeps_its_schema_and_the_check_agrees_with_the_library():
    texts = []
    verdicts = set()
    for seed in range(200):
        chance = random.Random(seed)
        schema = RandomSchemas(chance).document()
        try:
            compiled = compile_schema(schema)
        except Unenforceable:
            continue
        if text := random_text(as_lark(compiled.grammar), chance):
            assert (fault(schema, text), validator.fault(compiled.schema, text)) == (None, None), schema
            texts.append(text)
        if "format" not in json.dumps(schema):  # The library checks only some formats.
            for other in filter(str.isascii, texts[-8:]):
                verdicts.add(fault(schema, other) is None)
                assert (fault(schema, other) is None) == (validator.fault(compiled.schema, other) is None), (
                    schema,
                    other,
                )
    assert (len(texts) > 185, verdicts) == (True, {False, True})


def test_a_tools_plain_schema_allows_all_that_its_own_does():
    for seed in range(150):
        chance = random.Random(seed)
        maker = RandomSchemas(chance)
        schema = maker.document(maker.object)
        (plain,) = plain_arguments([{"parameters": schema}])
        try:
            own = random_text(lark_of(schema), chance)
        except Unenforceable:
            continue
        assert own is None or fault(plain.schema, own) is None, schema
        if plain.is_exact and (text := random_text(lark_of(plain.schema), chance)):
            assert fault(schema, text) is None, schema


def test_a_range_allows_exactly_its_numbers():
    texts = [
        "0",
        "1",
        "-1",
        "0.5",
        "0.50",
        "0.001",
        "0.0009",
        "-2.25",
        "-2.251",
        "9.5",
        "10",
        "99",
        "100.75",
        "100.8",
        "-300",
        "12",
    ]
    for seed in range(60):
        schema = RandomSchemas(random.Random(seed)).number(0)
        try:
            lark = lark_of(schema)
        except Unenforceable:
            lark = None
        for text in texts:
            if text != "0.50" or "multipleOf" not in schema:
                assert bool(lark and accepts(lark, text)) == (fault(schema, text) is None), (schema, text)


def test_no_number_is_rounded_onto_an_exclusive_bound():
    lark = lark_of({"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 1})
    for digits in range(1, 25):
        for text in ("0." + "9" * digits, "0.1" + "0" * digits + "1"):
            assert not accepts(lark, text) or 0.1 < float(text) < 1
    assert accepts(lark, "0.999999999999999")


@pytest.mark.parametrize(
    "pattern", [*PATTERNS, r"(?i)^A[b-c]\Z", r"^(?P<n>a){,2}$", r"(^|-)b(-|$)", r"^[\w-]+$", r"^[\s\S]$"]
)
def test_a_pattern_finds_what_pythons_finds(pattern):
    chance = random.Random(0)
    automata = Automata(Budget())
    for _ in range(400):
        text = "".join(chance.choices('ab1c- ."zA', k=chance.randint(0, 5)))
        assert automata.matches(parse_pattern(pattern), text) == bool(re.search(pattern, text)), text


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(gt=0, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: "list[Annotated[Cat | Dog, pydantic.Field(discriminator='kind')]]"


class Record(pydantic.BaseModel):
    id: uuid.UUID
    day: datetime.date
    at: datetime.datetime
    price: Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)]
    site: pydantic.HttpUrl
    colour: Colour = pydantic.Field(description="A reference with a sibling.")
    colours: set[Colour]
    pair: tuple[int, str]
    note: Annotated[str, pydantic.Field(min_length=1, max_length=5000)] | None
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


RECORD = {
    "id": "123e4567-e89b-42d3-a456-426614174000",
    "day": "2024-02-29",
    "at": "2025-01-31T23:59:59.25+01:00",
    "price": "123.45",
    "site": "https://example.com:8080/a%20b?" + "c" * 200,
    "colour": "red",
    "colours": ["blue", "red"],
    "pair": [1, "a"],
    "note": 'a\n"é' * 1000,
    "pet": {"kind": "dog", "friends": [{"kind": "cat", "lives": 9}]},
}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


@pytest.mark.parametrize(
    "schema", [Record.model_json_schema(), to_strict_json_schema(Record)], ids=["pydantic", "openai"]
)
def test_a_pydantic_model_is_held(schema):
    Record.model_validate(RECORD)
    assert allows(schema, RECORD)
    wrong = {
        "day": "2023-02-29",
        "colours": ["red", "red"],
        "pair": [1],
        "note": "a" * 5001,
        "pet": {"kind": "cat", "lives": 0},
    }
    assert [name for name, value in wrong.items() if allows(schema, RECORD | {name: value})] == []


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "string", "format": "email", "pattern": ZOD_EMAIL, "maxLength": 254},
            ["a.b@c.de"],
            ["a..b@c.de"],
        ),
        (
            {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
            [0, -5, 2**53 - 1],
            [2**53, 1.5],
        ),
        ({"oneOf": [{"const": n, "title": "A"} for n in range(500)]}, [0, 499], [500]),
        ({"pattern": r"^\p{Lu}\p{L}+$"}, ["Élan", "Ab"], ["élan", "A1"]),
        ({"required": ["a"]}, [{"a": 1}, {"a": [], "b": 2}], [{}, {"b": 1}, "a"]),
        ({"properties": {"a": {}}}, [{}, {"a": 1}], [{"a": 1, "b": 2}]),
        (
            {"properties": {"a": {"type": "null"}}, "additionalProperties": True},
            [{"a": None, "b": 2}],
            [{"a": 1}],
        ),
        ({"type": "number", "maximum": 1, "exclusiveMaximum": True}, [0.5, -9], [1]),
        ({"items": [{"type": "null"}], "additionalItems": {"const": 1}}, [[], [None, 1]], [[1], [None, 2]]),
        ({"oneOf": [{"minimum": 0, "maximum": 5}, {"minimum": 3}], "type": "integer"}, [0, 6], [4, -1]),
        ({"contains": {"const": 1}, "minContains": 2, "maxItems": 3}, [[1, "a", 1]], [[1], [1, 1, 1, 1]]),
        (
            {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "null"}},
            [{"b": None}],
            [{"c": None}],
        ),
        ({"$id": "Node", "properties": {"next": {"$ref": "Node"}}}, [{"next": {"next": {}}}], [{"next": 1}]),
        (
            {"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"const": {"k": [1]}}}},
            [{"k": [1]}],
            [{"k": []}],
        ),
        (
            {"anyOf": [{"type": "integer"}, {"type": "number", "minimum": 0, "maximum": 99}]},
            [12.5, 120],
            [120.5],
        ),
        (
            {"properties": {f"k{n}": {"type": "null"} for n in range(600)}},
            [{"k3": None, "k599": None}],
            [{"k": None}],
        ),
        ({"type": "string", "format": "path", "nullable": True, "enum": None}, ["a"], [1]),
    ],
)
def test_other_schemas_that_clients_write(schema, good, bad):
    lark = lark_of(schema)
    verdicts = [accepts(lark, json.dumps(value, ensure_ascii=False)) for value in [*good, *bad]]
    assert verdicts == [True] * len(good) + [False] * len(bad)


def test_a_named_key_cannot_come_again_in_another_spelling():
    lark = lark_of({"properties": {"é": {"type": "null"}}, "additionalProperties": True})
    assert [accepts(lark, text) for text in ('{"é": null, "è": 1}', '{"é": null, "\\u00e9": 1}')] == [
        True,
        False,
    ]


def test_a_choice_may_be_empty_or_have_any_character():
    texts = ["", 'a "b"\\', "北\n\x7f", "a"]
    lark = as_lark(compile_answer({"structured_outputs": {"choice": texts}}))
    assert [accepts(lark, text) for text in [*texts, "b"]] == [True] * 4 + [False]


def doubling(levels, combine):
    definitions = {f"d{n}": combine({"$ref": f"#/$defs/d{n + 1}"}, n) for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{levels}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "text"}, "type at #"),
        ({"properties": {"a": {"minimum": "1"}}}, "minimum at #/properties/a"),
        ({"properties": {"a": 1}}, "#/properties/a"),
        ({"pattern": "(a"}, "pattern"),
        ({"pattern": r"(a)\1"}, "pattern"),
        ({"pattern": "(?<=a)b"}, "pattern"),
        ({"pattern": "(?=.*a.{40}$).*b"}, "pattern"),
        ({"pattern": "(" * 5000 + ")" * 5000}, "pattern"),
        ({"pattern": "^" + "(a|b|$)x" * 40 + "$", "minLength": 99}, "minLength"),
        ({"pattern": "^" + "(" * 9 + "a" + "{2,99})" * 9 + "$"}, "pattern"),
        ({"$ref": "other.json#/a"}, "never fetched"),
        ({"$ref": "#/$defs/none"}, "$ref"),
        ({"$ref": "#"}, "$ref"),
        ({"not": {"$ref": "#"}}, "$ref"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "$ref"),
        ({"$dynamicRef": "#a"}, "$dynamicRef"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"contains": {}, "maxContains": 1}, "maxContains"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"allOf": [{}], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "minimum"),
        ({"type": "integer", "multipleOf": 1_000_003}, "multipleOf"),
        ({"type": "string", "minLength": 10**9}, "minLength"),
        ({"enum": []}, "enum"),
        ({"const": "\ud800"}, "surrogate"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "allOf"),
        (doubling(40, lambda inner, n: {"anyOf": [inner, {**inner}]}), "too complex"),
        (doubling(3000, lambda inner, n: inner), "$ref"),
    ],
)
def test_what_cannot_be_held_is_refused_by_its_keyword(schema, keyword):
    with pytest.raises(Unenforceable, match=re.escape(keyword)):
        compile_schema(schema)
    (plain,) = plain_arguments([{"parameters": {**schema, "properties": {"inner": schema}}}])
    Judge.check_schema(plain.schema)


def test_the_check_ends_where_backtracking_would_not():
    evil = compile_schema(
        {"patternProperties": {"^(a+)+$": {"pattern": "^(a|aa)+$"}}, "additionalProperties": False}
    )
    assert "additionalProperties fails" in validator.fault(evil.schema, json.dumps({"a" * 5000 + "!": ""}))
    assert "pattern fails" in validator.fault(evil.schema, json.dumps({"a": "a" * 5000 + "!"}))
    branches = [{"properties": {"in": {"$ref": "#"}, "tag": {"const": tag}}} for tag in "ab"]
    nested = '{"in": ' * 60 + "{}" + ', "tag": "b"}' * 60
    assert validator.fault(compile_schema({"anyOf": branches}).schema, nested) is None
