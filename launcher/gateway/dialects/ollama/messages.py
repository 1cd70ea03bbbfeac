"""Ollama's messages and tools, as OpenAI's. Their shapes have been validated."""

from typing import Any

from launcher.backend.api import Json
from launcher.chat_formats.parts import image_part, text_part

# By how a file begins, in base64. Any other is sent as a PNG, and its bytes decide.
IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp", "Qk": "bmp"}
# Clients in typed languages write null for those that a tool does not have.
SCHEMA_KEYS = frozenset("type description parameters properties required items enum anyOf $defs".split())


def as_messages(given: list[Json]) -> list[Json]:
    messages = []
    unanswered: list[Json] = []  # the calls of the latest turn that has some
    for position, theirs in enumerate(given):
        role = theirs["role"].lower()
        message = {"role": role, "content": as_content(theirs.get("content"), theirs.get("images"))}
        if theirs.get("thinking"):
            message["reasoning_content"] = theirs["thinking"]
        if theirs.get("tool_calls"):
            calls = [_call(call, position, number) for number, call in enumerate(theirs["tool_calls"])]
            message["tool_calls"] = calls
            unanswered = list(calls)
        if role == "tool":
            message["tool_call_id"] = _take_call_id(theirs, unanswered)
        messages.append(message)
    return messages


def as_content(text: str | None, images: list[str] | None) -> str | list[Json]:
    """Images come before the text, as they do in Ollama's prompts."""
    if not images:
        return text or ""
    parts = [image_part(_data_url(image)) for image in images]
    return [*parts, text_part(text)] if text else parts


def as_tools(given: list[Json]) -> list[Json]:
    return [{"type": "function", "function": _without_nulls(tool["function"])} for tool in given]


def _data_url(image: str) -> str:
    """The text is always taken as the image itself, and never as a path or a URL."""
    if image.startswith("data:"):
        return image
    kind = next((kind for start, kind in IMAGE_TYPES.items() if image.startswith(start)), "png")
    return f"data:image/{kind};base64,{''.join(image.split())}"


def _call(call: Json, position: int, number: int) -> Json:
    """A missing id is made from the call's place, so that the prompt is the same in the next turn."""
    return {"id": call.get("id") or f"o{position:04}{number:04}", "function": call["function"]}


def _take_call_id(result: Json, unanswered: list[Json]) -> str | None:
    """The id of the call that a result answers: by its id, else by the tool's name, else the first."""
    name = result.get("tool_name") or result.get("name")
    by_id = [call for call in unanswered if call["id"] == result.get("tool_call_id")]
    by_name = [call for call in unanswered if call["function"].get("name") == name]
    candidates = by_id or by_name or unanswered
    if not candidates:
        return result.get("tool_call_id")
    call = candidates[0]
    unanswered.remove(call)
    return str(call["id"])


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    kept = {key: each for key, each in value.items() if each is not None or key not in SCHEMA_KEYS}
    return {key: _without_nulls(each) for key, each in kept.items()}
