"""From what a client asks for to a grammar. These functions block, and raise `Unenforceable`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from launcher.grammars import expressions as ex
from launcher.grammars.automata import Automata
from launcher.grammars.expressions import Expression
from launcher.grammars.json_values import JsonValues
from launcher.grammars.limits import Budget, Unenforceable
from launcher.grammars.memo import SchemaMemo
from launcher.grammars.patterns import parse_pattern
from launcher.grammars.rules import Rules
from launcher.grammars.schemas import Keywords, read_schema
from launcher.grammars.texts import Texts

ANY_OBJECT = {"type": "object"}
NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class CompiledSchema:
    schema: Keywords  # as `read_schema` gives it
    grammar: Expression


@SchemaMemo
def compile_schema(given: Mapping[str, Any], budget: Budget) -> CompiledSchema:
    schema = read_schema(given, budget)
    return CompiledSchema(schema, JsonValues(schema, budget).compile())


@lru_cache(16)
def compile_text(text: Expression) -> Expression:
    budget = Budget()
    rules = Rules(budget)
    start = Texts(rules, Automata(budget), budget).bare(text)
    rules.finish()
    if start.body is ex.NOTHING:
        raise Unenforceable("no text matches it")
    return start


def compile_answer(fields: Mapping[str, Any]) -> Expression | None:
    """The grammar of the schema, the choice or the regex in a request's fields, if it has one."""
    if schema := answer_schema(fields):
        return compile_schema(schema).grammar
    text = answer_text(fields)
    return text and compile_text(text)


def answer_schema(fields: Mapping[str, Any]) -> Mapping[str, Any] | None:
    asked = fields.get("response_format", {})
    if asked.get("type") not in ("json_object", "json_schema"):
        return None
    return asked.get("json_schema", {}).get("schema") or ANY_OBJECT


def answer_text(fields: Mapping[str, Any]) -> Expression | None:
    """The regular expression of a request's choice or regex."""
    match fields.get("structured_outputs"):
        case {"choice": texts}:
            return ex.choice(map(ex.literal, texts))
        case {"regex": pattern}:
            return parse_pattern(pattern, True)
    return None


def arguments_schema(function: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**(function.get("parameters") or NO_ARGUMENTS), "type": "object"}
