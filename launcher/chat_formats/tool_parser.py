"""Reads tool calls out of a reply while it is written, so that their arguments can be streamed."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from launcher.chat_formats.markers import MarkerSearch
from launcher.chat_formats.tool_formats import JSON_HEAD, ToolFormat

Json = dict[str, Any]
NEXT_PARAMETER = re.compile(r"<parameter=([^>]+)>(?:\n|(?=[^\n]))|</function>")
PARAMETER_ENDS = ("\n</parameter>", "</parameter>")


def new_call_id() -> str:
    return uuid.uuid4().hex[:9]  # Mistral's templates accept only nine letters and digits.


def is_json(arguments: str) -> bool:
    """False for a call's arguments that are unfinished, or broken."""
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        return False
    return True


def join_calls(pieces: list[Json]) -> list[Json]:
    """Whole tool calls, from the pieces that a stream has."""
    calls: dict[int, Json] = {}
    for piece in pieces:
        function = piece.get("function") or {}
        if piece["index"] in calls:
            calls[piece["index"]]["function"]["arguments"] += function.get("arguments") or ""
        else:
            call = {key: value for key, value in piece.items() if key != "index"}
            function = {**function, "arguments": function.get("arguments") or ""}
            calls[piece["index"]] = {**call, "type": "function", "function": function}
    return list(calls.values())


class ToolCallParser:
    """Splits a reply that arrives in pieces into prose and tool calls, in the pieces that OpenAI streams."""

    def __init__(self, tool_format: ToolFormat, schemas: Mapping[str, Any], parallel: bool) -> None:
        self._tool_format, self._schemas, self._parallel = tool_format, schemas, parallel
        self._opener = MarkerSearch(tool_format.openers)
        self._unread = ""
        self._arguments: _JsonArguments | _XmlArguments | None = None
        self.calls = 0

    def add(self, text: str) -> tuple[str, list[Json]]:
        prose = ""
        if not self._opener.found:
            prose = self._opener.add(text)
            if not self._opener.found:
                return prose, []
            text = self._opener.held
        self._unread += text
        return prose, list(self._read())

    def finish(self) -> tuple[str, list[Json]]:
        """Return what was held back. Text that only began like a call to a listed tool is prose."""
        if not self._opener.found:
            return self._opener.held, []
        pieces = [] if self._arguments else list(self._unusual_calls())
        return "" if self.calls else self._unread, pieces

    def _read(self) -> Iterator[Json]:
        while self._arguments or self._wants_more:
            if self._arguments is None:
                head = re.match(self._tool_format.head, self._unread)
                if not head or head[1] not in self._schemas:
                    return
                self._unread, schema = self._unread[head.end() :], self._schemas[head[1]]
                self._arguments = _XmlArguments(schema) if self._tool_format.is_xml else _JsonArguments()
                yield self._begin(head[1], "")
            text, self._unread = self._arguments.add(self._unread)
            if text:
                yield {"index": self.calls - 1, "function": {"arguments": text}}
            if not self._arguments.is_whole:
                return
            self._arguments = None

    @property
    def _wants_more(self) -> bool:
        return self._parallel or not self.calls

    def _begin(self, name: str, arguments: str) -> Json:
        self.calls += 1
        function = {"name": name, "arguments": arguments}
        return {"index": self.calls - 1, "id": new_call_id(), "type": "function", "function": function}

    def _unusual_calls(self) -> Iterator[Json]:
        """Parse the calls that cannot be streamed: with their keys in another order, or no arguments."""
        position = 0
        with suppress(ValueError, LookupError, TypeError):
            while self._tool_format.head == JSON_HEAD and self._wants_more:
                call, position = json.JSONDecoder().raw_decode(
                    self._unread, self._unread.index("{", position)
                )
                arguments = call.get("arguments", call.get("parameters", {}))
                if call["name"] in self._schemas and isinstance(arguments, dict):
                    yield self._begin(call["name"], json.dumps(arguments, ensure_ascii=False))


class _JsonArguments:
    """Passes one JSON object on. `add` returns its new text, and whatever follows it."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._is_escaped = 0, False, False
        self.is_whole = False

    def add(self, text: str) -> tuple[str, str]:
        for end, character in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    self.is_whole = True
                    return text[:end], text[end:]
        return text, ""


class _XmlArguments:
    """Turns <parameter=NAME> elements into one JSON object. Strings are streamed; other values come whole."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._properties = schema.get("properties") or {}
        self._end: MarkerSearch | None = None  # of the value that is being read
        self._value: str | None = None  # its text so far, unless it is a string
        self._may_be_text = False
        self._before_key = "{"
        self.is_whole = False

    def add(self, text: str) -> tuple[str, str]:
        written = ""
        while True:
            if self._end:
                written += self._read_value(self._end.add(text), bool(self._end.found))
                if not self._end.found:
                    return written, ""
                text, self._end = self._end.after, None
            if not (found := NEXT_PARAMETER.search(text)):
                return written, text
            text = text[found.end() :]
            if found[1] is None:
                self.is_whole = True
                return written + ("{}" if self._before_key == "{" else "}"), text
            types = types_of(self._properties.get(found[1]))
            is_string = types == {"string"}
            self._may_be_text = "string" in types
            written += f"{self._before_key}{json.dumps(found[1])}: " + '"' * is_string
            self._before_key = ", "
            self._value = None if is_string else ""
            self._end = MarkerSearch(PARAMETER_ENDS)

    def _read_value(self, text: str, is_last: bool) -> str:
        if self._value is None:
            return json.dumps(text, ensure_ascii=False)[1:-1] + '"' * is_last
        self._value += text
        return _as_json(self._value, self._may_be_text) if is_last else ""


def types_of(schema: Any) -> set[str]:
    """The JSON types that a schema allows. XML holds a string as plain text, and any other as JSON."""
    if not isinstance(schema, dict) or not schema.keys() & {"type", "anyOf", "oneOf", "$ref"}:
        return {"string"}
    if isinstance(members := schema.get("anyOf") or schema.get("oneOf"), list):
        return {name for member in members for name in types_of(member)}
    given = schema.get("type", "object")
    return set(map(str, given if isinstance(given, list) else [given]))


def _as_json(text: str, may_be_text: bool) -> str:
    spelt = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    with suppress(ValueError):
        if (value := json.loads(spelt)) is None or not may_be_text:
            return json.dumps(value, ensure_ascii=False)
    return json.dumps(text, ensure_ascii=False)
