"""Writes what a reply must look like as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from launcher.chat_formats.reasoning_parser import Markers
from launcher.chat_formats.tool_parser import types_of
from launcher.grammars.compiler import ANY_OBJECT, compile_schema
from launcher.grammars.expressions import Expression
from launcher.grammars.limits import Unenforceable
from launcher.grammars.notations import Lark

from .prompts import Tools

ANY_TEXT = "/(?s:.*)/"


class Grammar:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special = special_tokens  # which llguidance matches only by their ids
        self._rules: list[str] = []
        self._compiled = Lark()

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, *self._compiled.rules()])

    def after_reasoning(self, markers: Markers, is_open: bool, answer: str) -> str:
        thought = self._text_up_to(markers.closer) + r" /\n{1,2}/?"
        return f"{thought} {answer}" if is_open else f"({self._literal(markers.opener)} {thought})? {answer}"

    def compiled(self, grammar: Expression) -> str:
        return self._compiled.item(grammar)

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
        ways = []
        for name, schema in tools.schemas.items():
            if tool_format.is_xml:
                arguments = self._xml_arguments(schema)
            else:  # A tool without `strict` is held as far as it can be, and is never refused.
                arguments = self._json(tools.strict.get(name, schema), ANY_OBJECT)
            head = self._literal(before_name.removeprefix(opener) + name + before_arguments)
            ways.append(f"{head} {arguments} {self._literal(after)}")
        call = self.either(ways)
        if tools.parallel and tool_format.between_calls is not None:
            call += f" ({self._literal(tool_format.between_calls + opener)} {call})*"
        if is_optional:
            return self.either([ANY_TEXT, f"{self._text_up_to(opener)} {call}"])
        return f"{self._literal(opener)} {call}"

    def _json(self, schema: Mapping[str, Any], fallback: Mapping[str, Any]) -> str:
        with suppress(Unenforceable):
            return self.compiled(compile_schema(schema).grammar)
        return self.compiled(compile_schema(fallback).grammar)

    def _xml_arguments(self, schema: Mapping[str, Any]) -> str:
        """A string stands bare. The gateway corrects a strict call that breaks what is left free here."""
        end = "\n</parameter>\n"
        elements = []
        for name, kind in schema.get("properties", {}).items():
            ways = kind.get("anyOf", [kind])
            if "string" not in types_of(kind):
                value = f"{self._json(kind, {})} {self._literal(end)}"
            elif all("enum" in way or way.get("type") == "null" for way in ways):
                listed = [each for way in ways for each in way.get("enum", [None])]
                texts = [each if isinstance(each, str) else json.dumps(each) for each in listed]
                value = f"{self.choice(texts)} {self._literal(end)}"
            else:
                value = self._text_up_to(end)
            start = self._literal(f"<parameter={name}>\n")
            elements.append(f"({start} {value})" + "?" * (name not in schema["required"]))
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
