"""Reads the user's own requests from a file. No message here quotes them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.backend.api.request import Json
from launcher.errors import StokerError, usage_error
from launcher.files import read_user_text

BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1e\x1a]*")
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")
REPLACED_FIELDS = ("model", "stream", "stream_options", *LENGTH_FIELDS)
FORMS = 'Write one JSON object on each line, with "messages" or "prompt", as for OpenAI\'s API.'


@dataclass(frozen=True)
class OwnRequest:
    where: str  # such as "line 3 of requests.jsonl"
    fields: Json = field(repr=False)

    def body(self, seed: str, most_tokens: int) -> Json:
        """The request, greedy and cut short. The seed in front keeps an earlier round out of the cache."""
        lengths = [most_tokens, *filter(None, (_length(self.fields.get(name)) for name in LENGTH_FIELDS))]
        body = {name: value for name, value in self.fields.items() if name not in REPLACED_FIELDS}
        body |= {"max_tokens": min(lengths), "temperature": 0}
        if "messages" not in body:
            return body | {"prompt": f"{seed} {body['prompt']}"}
        first, *others = body["messages"]
        content = first.get("content") or ""
        if isinstance(content, list):
            content = [{"type": "text", "text": seed}, *content]
        else:
            content = f"{seed} {content}"
        return body | {"messages": [first | {"content": content}, *others]}


def read_requests(path: Path) -> list[OwnRequest]:
    """Read JSON lines, or any run of JSON values, of which each is a request or a list of them."""
    requests = []
    for line, value in _values(read_user_text(path, "file of requests"), path):
        where = f"line {line} of {path}"
        if isinstance(value, list) and not _is_conversation(value):
            requests += [_request(item, f"item {n} at {where}") for n, item in enumerate(value, 1)]
        else:
            requests.append(_request(value, where))
    if not requests:
        raise usage_error(f"{path} has no requests.", FORMS)
    return requests


def _values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder()
    position = 0
    line = 1
    while (start := _next_value(text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise usage_error(f"Line {error.lineno} of {path} is not JSON: {error.msg}.", FORMS) from None
        except (RecursionError, ValueError):
            raise usage_error(
                f"Line {line} of {path} is nested too deeply, or has a huge number.", FORMS
            ) from None
        yield line, value
        line += text.count("\n", start, position)


def _next_value(text: str, position: int) -> int:
    between = BETWEEN_VALUES.match(text, position)
    return between.end() if between else position


def _request(value: Any, where: str) -> OwnRequest:
    if isinstance(value, dict) and isinstance(value.get("body"), dict):  # a line of OpenAI's batch files
        value = value["body"]
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise _not_a_request(where, "is not an object")
    if value.get("messages") is None:
        if not isinstance(value.get("prompt"), str):
            raise _not_a_request(where, 'has neither "messages" nor a text as its "prompt"')
        return OwnRequest(where, {name: item for name, item in value.items() if item is not None})
    if not _is_conversation(value["messages"]):
        raise _not_a_request(where, 'has "messages" that are not a list of objects with a "role"')
    messages = list(value["messages"])
    if len(messages) > 1 and messages[-1]["role"] == "assistant" and not value.get("continue_final_message"):
        messages.pop()  # A saved conversation ends with its answer.
    return OwnRequest(where, value | {"messages": messages})


def _is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list) and len(value) > 0
    return is_list and all(isinstance(message, dict) and "role" in message for message in value)


def _not_a_request(where: str, what: str) -> StokerError:
    return usage_error(f"The request on {where} {what}.", FORMS)


def _length(value: Any) -> int:
    """Exports write 20 as 20.0 or "20" too. 0 for anything that sets no limit."""
    try:
        return max(0, int(float(value)))
    except (TypeError, ValueError, OverflowError):
        return 0
