"""Writes what a reply must look like as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from launcher.chat_formats.reasoning_parser import Markers
from launcher.chat_formats.tool_parser import types_of

from .prompts import Tools

ANY_TEXT = "/(?s:.*)/"
# Left free, a model can write white space until its tokens run out.
JSON_STYLE = {"whitespace_pattern": r"[ \n\t]{0,24}", "coerce_one_of": True}
STRING_KEYWORDS = {"pattern", "minLength", "maxLength"}


class Grammar:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special = special_tokens  # which llguidance matches only by their ids
        self._rules: list[str] = []

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def after_reasoning(self, markers: Markers, is_open: bool, answer: str) -> str:
        thought = self._text_up_to(markers.closer) + r" /\n{1,2}/?"
        return f"{thought} {answer}" if is_open else f"({self._literal(markers.opener)} {thought})? {answer}"

    def json(self, schema: Mapping[str, Any], is_strict: bool = True) -> str:
        """Unless it is strict, keywords that cannot be enforced are passed over."""
        style = {**JSON_STYLE, "lenient": not is_strict}
        closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
        return self._rule("%json " + json.dumps({**closed, "x-guidance": style}))

    def choice(self, texts: Iterable[str]) -> str:
        return self.either(json.dumps(text, ensure_ascii=False) for text in texts)

    def nested(self, lark: str) -> str:
        return self._rule(f"%lark {{\n{lark}\n}}")

    def either(self, expressions: Iterable[str]) -> str:
        return self._rule(" | ".join(expressions))

    def calls(self, tools: Tools, is_optional: bool) -> str:
        """If they are optional, prose may come before them or in their place."""
        tool_format = tools.tool_format
        opener, (before_name, before_arguments, after) = tool_format.openers[0], tool_format.layout
        arguments = self._xml_arguments if tool_format.is_xml else self._json_arguments
        call = self.either(
            self._literal(before_name.removeprefix(opener) + name + before_arguments)
            + f" {arguments(schema, tools.is_strict)} {self._literal(after)}"
            for name, schema in tools.schemas.items()
        )
        if tools.parallel and tool_format.between_calls is not None:
            call += f" ({self._literal(tool_format.between_calls + opener)} {call})*"
        if is_optional:
            return self.either([ANY_TEXT, f"{self._text_up_to(opener)} {call}"])
        return f"{self._literal(opener)} {call}"

    def _json_arguments(self, schema: Mapping[str, Any], is_strict: bool) -> str:
        return self.json({"type": "object", **(schema or {"properties": {}})}, is_strict)

    def _xml_arguments(self, schema: Mapping[str, Any], is_strict: bool) -> str:
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        elements = []
        for name, kind in (schema.get("properties") or {}).items():
            end = "\n</parameter>\n"
            if "string" not in types_of(kind):
                value = f"{self.json(kind | definitions, is_strict)} {self._literal(end)}"
            elif texts := kind.get("enum") or ([kind["const"]] if "const" in kind else []):
                value = f"{self.choice(map(str, texts))} {self._literal(end)}"
            elif is_strict and (keywords := kind.keys() & STRING_KEYWORDS):
                raise ValueError(f"{min(keywords)} of {name}, in this model's format for calls")
            else:
                value = self._text_up_to(end)
            start = self._literal(f"<parameter={name}>\n")
            elements.append(f"({start} {value})" + "?" * (name not in schema.get("required", ())))
        return " ".join(elements)

    def _literal(self, text: str) -> str:
        present = [re.escape(token) for token in self._special if token in text]
        pieces = re.split(f"({'|'.join(present)})", text) if present else [text]
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in self._special else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )

    def _text_up_to(self, marker: str) -> str:
        if any(token in marker for token in self._special):
            return f"{ANY_TEXT} {self._literal(marker)}"
        return self._rule(f"{ANY_TEXT} {json.dumps(marker)}", "[lazy]")

    def _rule(self, expression: str, attribute: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {expression}")
        return name


def _closed(schema: Any) -> Any:
    """As on other engines, a model may not invent keys that an object's schema does not list."""
    if not isinstance(schema, dict):
        return list(map(_closed, schema)) if isinstance(schema, list) else schema
    closed = dict(schema)
    for key in schema.keys() & {"properties", "$defs", "definitions"}:
        closed[key] = {name: _closed(inner) for name, inner in schema[key].items()}
    if "properties" not in schema:
        return closed | {key: _closed(schema[key]) for key in schema.keys() & {"items", "anyOf", "oneOf"}}
    lists_all = set(schema.get("required", ())) <= schema["properties"].keys()
    is_combined = schema.keys() & {"anyOf", "oneOf", "$ref"}
    return {"additionalProperties": False, **closed} if lists_all and not is_combined else closed
