"""What the dialects share as they turn their requests into OpenAI's chat."""

import json
from collections.abc import Collection
from typing import Any

from launcher.backend.api import HttpError, Json
from launcher.gateway.checks.history import too_many_messages
from launcher.gateway.checks.rewrites import join_leading_system, later_system_as_user
from launcher.gateway.limits import MOST_MESSAGES

# What means nothing to a model: ids, signatures, and encrypted or binary data.
OPAQUE_KEYS = frozenset(
    """id call_id tool_use_id status caller cache_control signature fingerprint encrypted_content
    encrypted_index encrypted_stdout data file_data image_url audio_url""".split()
)


def other_fields(body: Json, handled: Collection[str], refused: tuple[str, ...]) -> Json:
    """Fields of no dialect pass through, as they do on OpenAI's routes."""
    if asked := [name for name in refused if body.get(name)]:
        raise HttpError(400, f"{asked[0]} is not supported.", "unsupported_parameter", asked[0])
    if body.get("n", 1) != 1:
        raise HttpError(400, "This route gives one reply. Use n in a chat.", "unsupported_parameter", "n")
    return {name: value for name, value in body.items() if name not in handled and name not in refused}


def listed(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise HttpError(400, f"{name} must be a list.", param=name)
    if len(value) > MOST_MESSAGES:
        raise too_many_messages(name)
    return value


def unreadable(value: Any, name: str) -> HttpError:
    kind = value.get("type") if isinstance(value, dict) else None
    what = f"of the type {kind[:40]}" if isinstance(kind, str) else "of this shape"
    return HttpError(400, f"An entry {what} in {name} is incomplete or not supported.", param=name)


def as_content(parts: list[Json]) -> str | list[Json]:
    """Plain text where that is all, since some templates take nothing else."""
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


def file_part(name: Any, data: Any = None) -> Json:
    """A file, with its `data:` URL unless it is stored elsewhere."""
    return {"type": "file", "file": {"filename": name, "file_data": data}}


def described(entry: Json) -> str:
    """An entry of the history that a chat has no form for, such as a hosted search, as a line of text."""
    details = _readable({key: value for key, value in entry.items() if key != "type"})
    return f"[{entry['type']}: {json.dumps(details, ensure_ascii=False)}]"


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") == "text" and "data" in value:  # the source of a plain document
        return value["data"]
    return {
        key: _readable(each) for key, each in value.items() if key not in OPAQUE_KEYS and each is not None
    }


def tool_result(call_id: str, parts: list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": as_content(parts)}


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """Later ones become the user's. Some templates would move them to the start, and spoil the cache."""
    spoken = [message for message in messages if message["role"] != "system" or message["content"]]
    return later_system_as_user(join_leading_system(spoken))
