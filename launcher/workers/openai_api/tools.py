"""Tool calls as the common chat templates have a model write them."""

import json
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .text import MarkerSearch

Call = tuple[str, Any]


@dataclass(frozen=True)
class Dialect:
    name: str
    in_template: str  # a pattern that only this family's templates match
    openers: tuple[str, ...]
    parse: Callable[[str, dict[str, Any]], Iterator[Call]]
    before_name: str  # how a call begins, for when the client demands one
    after_name: str


def _json_calls(text: str, schemas: dict[str, Any]) -> Iterator[Call]:
    decoder, position = json.JSONDecoder(), 0
    while start := re.compile(r'\{\s*"').search(text, position):
        call, position = decoder.raw_decode(text, start.start())
        yield call["name"], call.get("arguments", call.get("parameters", {}))


def _named_json_calls(text: str, schemas: dict[str, Any]) -> Iterator[Call]:
    for found in re.finditer(r"\[TOOL_CALLS\]\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*", text):
        yield found[1], json.JSONDecoder().raw_decode(text, found.end())[0]


def _xml_calls(text: str, schemas: dict[str, Any]) -> Iterator[Call]:
    for name, inside in re.findall(r"<function=([^>]+)>(.*?)</function>", text, re.S):
        properties = schemas[name].get("properties", {})
        pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", inside, re.S)
        kinds = {key: properties.get(key, {}).get("type", "string") for key, _ in pairs}
        yield name, {key: _typed(value, kinds[key]) for key, value in pairs}


def _typed(value: str, kind: Any) -> Any:
    return value if "string" in kind else json.loads(value.lower() if kind == "boolean" else value)


DIALECTS = (
    Dialect("qwen3-xml", "<function=", ("<tool_call>",), _xml_calls, "<tool_call>\n<function=", ">\n"),
    Dialect(
        "hermes",
        r"(?s)^(?!.*<arg_key>).*<tool_call>",
        ("<tool_call>",),
        _json_calls,
        '<tool_call>\n{"name": "',
        '", "arguments":',
    ),
    Dialect("mistral", r"\[ARGS\]", ("[TOOL_CALLS]",), _named_json_calls, "[TOOL_CALLS]", "[ARGS]"),
    Dialect(
        "mistral",
        r"\[TOOL_CALLS\]",
        ("[TOOL_CALLS]",),
        _json_calls,
        '[TOOL_CALLS] [{"name": "',
        '", "arguments":',
    ),
    Dialect(
        "llama3",
        "ipython",
        ("<|python_tag|>", '{"name"', '{"type": "function"'),
        _json_calls,
        '{"name": "',
        '", "parameters":',
    ),
)


def dialect_of(template: str | None) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if re.search(dialect.in_template, template or "")), None)


class CallReader:
    """Lets a reply's prose through, and keeps what follows an opener until the reply ends."""

    def __init__(self, dialect: Dialect, schemas: dict[str, Any], written: str, parallel: bool) -> None:
        self._dialect, self._schemas, self._parallel = dialect, schemas, parallel
        self._search = MarkerSearch(dialect.openers)
        self._search.add(written)

    def add(self, text: str) -> str:
        return self._search.add(text)

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The calls; or, if what was kept is no valid call to a listed tool, that text."""
        try:
            calls = list(self._dialect.parse(self._search.held, self._schemas))
            valid = all(name in self._schemas and isinstance(arguments, dict) for name, arguments in calls)
        except (ValueError, LookupError, TypeError, AttributeError):
            valid = False
        if not valid or not calls:
            return self._search.held, []
        return "", [_as_openai(*call) for call in (calls if self._parallel else calls[:1])]


def _as_openai(name: str, arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    # Mistral's templates accept only ids of nine letters and digits.
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}
