"""Repairs what a client may send back in its history, but no engine takes.

A client sends its whole history with every request, so one refused entry would fail every later turn.
This runs before validation, and leaves malformed entries to that.
"""

import base64
import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from launcher.backend.api import HttpError, Json
from launcher.backend.api.http_error import too_long
from launcher.chat_formats.parts import text_part, tool_call
from launcher.gateway.checks.media import count_pixels, too_many_images
from launcher.gateway.limits import MOST_IMAGES, MOST_MESSAGES
from launcher.gateway.upstream import Upstream
from launcher.workers.openai_api.images import MOST_PIXELS

LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # left where a JavaScript client has cut a text
TEXT_FILE = re.compile(r"data:(?:text/|application/(?:json|xml|yaml))[^,]{0,100};base64,")
THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")  # of another provider's model
LONGEST_FILE_NAME = 200


def repair_history(fields: Json, upstream: Upstream, may_fetch: bool) -> Any:
    """The chat's messages, repaired. What the model cannot read is refused only in a new question."""
    messages = fields["messages"]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return messages
    if len(messages) > MOST_MESSAGES:
        raise too_many_messages("messages")
    if upstream.takes_images:
        _limit_images(messages)
    question = _new_question(messages, fields)
    repaired: list[Json] = []
    shown: list[Json] = []  # the images in a run of tool results, whose own messages hold only text
    for position, given in enumerate(messages):
        message = _without_legacy_fields(given, position)
        role = message.get("role")
        if shown and role != "tool":
            repaired.append({"role": "user", "content": shown})
            shown = []
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = [_call(call, position, n) for n, call in enumerate(message["tool_calls"])]
        is_question = given is question
        content = message.get("content")
        if content is None and not is_question:
            message["content"] = ""
        elif isinstance(content, list):
            if role == "assistant":
                content = [part for part in content if not _is_of_type(part, *THOUGHT_PARTS)]
            parts = [_part(part, upstream, may_fetch, is_question) for part in content]
            if role == "tool" and any(map(_is_image, parts)):
                shown += filter(_is_image, parts)
                parts = [text_part("[An image follows.]") if _is_image(part) else part for part in parts]
            message["content"] = parts or ""
        for key in ("content", "reasoning", "reasoning_content"):
            if isinstance(message.get(key), str) and not is_question:
                message[key] = _unicode(message[key])
        repaired.append(message)
    if shown:
        repaired.append({"role": "user", "content": shown})
    return repaired


def too_many_messages(name: str) -> HttpError:
    return too_long(f"{name} may have {MOST_MESSAGES} entries.", name)


def read_object(text: str) -> Json | None:
    """The JSON object in a text, or None if it holds anything else."""
    with suppress(ValueError, TypeError):
        value = from_json(text, allow_inf_nan=False)
        if isinstance(value, dict):
            return value
    return None


def _limit_images(messages: list[Json]) -> None:
    """The header of each is read, even if it is then left out, and so escapes `check_content`."""
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    if sum(_is_image(part) for content in contents for part in content) > MOST_IMAGES:
        raise too_many_images()


def _new_question(messages: list[Json], fields: Json) -> Json | None:
    """The message that its sender can still change. An agent cannot: it merges the next one into it."""
    turns = messages[:-1] if fields.get("continue_final_message") else messages
    match turns:
        case [*_, {"role": "tool"}, _]:
            return None
        case [*_, {"role": "user"}] if not fields.get("tools"):
            return turns[-1]
    return None


def _without_legacy_fields(given: Json, position: int) -> Json:
    """A copy, with `function_call` as a tool call, the role `function` as `tool`, and a refusal as text."""
    message = dict(given)
    function = message.pop("function_call", None)
    if function and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": function}]
    if message.get("role") == "function":
        message["role"] = "tool"
    if message.get("role") == "tool" and not message.get("tool_call_id"):
        message["tool_call_id"] = _call_id(max(0, position - 1), 0)
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    refusal = message.pop("refusal", None)
    if refusal and not message.get("content"):
        message["content"] = refusal
    return message


def _call_id(position: int, number: int) -> str:
    return f"c{position:04}{number:04}"


def _call(call: Any, position: int, number: int) -> Any:
    """With an id and a name, and with arguments that are a JSON object, as templates need."""
    if not isinstance(call, dict) or not isinstance(call.get("function"), dict):
        return call
    arguments = call["function"].get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    arguments = _unicode(arguments)
    if read_object(arguments) is None:
        arguments = json.dumps({"unparsed_arguments": arguments}, ensure_ascii=False)
    call_id = call.get("id") or _call_id(position, number)
    return tool_call(call_id, call["function"].get("name") or "unnamed", arguments)


def _part(part: Any, upstream: Upstream, may_fetch: bool, is_question: bool) -> Any:
    match part:
        case {"type": "text", "text": str(text)} if not is_question:
            return {**part, "text": _unicode(text)}
        case {"type": "refusal", "refusal": str(text)} | {
            "type": "input_text" | "output_text",
            "text": str(text),
        }:
            return text_part(_unicode(text))
        case {"type": "file", "file": dict(file)}:
            decoded = _file_text(file.get("file_data"))
            if decoded is not None:
                return text_part(decoded)
            name = _unicode(str(file.get("filename") or file.get("file_id") or "")[:LONGEST_FILE_NAME])
            what = f"The file {name}".rstrip()
            problem = "only text files and images in the request itself can be read"
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            if is_question and upstream.takes_images:
                return part  # `check_content` says what is wrong with it.
            what = "An image"
            problem = _image_problem(url, upstream, may_fetch)
        case {"type": str(kind)} if kind not in ("text", "image_url") and not is_question:
            what = f"A part of the type {_unicode(kind[:40])}"
            problem = "" if _may_take(kind, upstream) else "this model cannot read it"
        case _:
            return part
    if not problem:
        return part
    if is_question:
        raise HttpError(400, f"{what} cannot be sent: {problem}. Send its content as text.", param="messages")
    return text_part(f"[{what} is left out: {problem}.]")


def _may_take(kind: str, upstream: Upstream) -> bool:
    """Whether the model may read a part such as input_audio or video_url. Its template would mention it."""
    template = upstream.rules.template
    medium = kind.removeprefix("input_").partition("_")[0]
    return template is None or (medium in ("image", "audio", "video") and medium in template.jinja)


def _image_problem(url: str, upstream: Upstream, may_fetch: bool) -> str:
    if not upstream.takes_images:
        return "this model takes no images"
    if not url.startswith("data:"):
        return "" if may_fetch else "the server fetches no URL without --allow-image-urls"
    pixels = None
    with suppress(ValueError):
        pixels = count_pixels(base64.b64decode(url.partition(",")[2]))
    if pixels is None:
        return "its format cannot be read"
    return "it has too many pixels" if pixels > MOST_PIXELS else ""


def _file_text(data: Any) -> str | None:
    if isinstance(data, str) and TEXT_FILE.match(data):
        with suppress(ValueError):
            return base64.b64decode(data.partition(",")[2]).decode(errors="replace")
    return None


def _is_image(part: Any) -> bool:
    return _is_of_type(part, "image_url")


def _is_of_type(part: Any, *kinds: str) -> bool:
    return isinstance(part, dict) and part.get("type") in kinds


def _unicode(text: str) -> str:
    return text if text.isascii() else LONE_SURROGATE.sub("\ufffd", text)
