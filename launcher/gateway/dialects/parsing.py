"""What the dialects share as they turn their requests into OpenAI's chat."""

from typing import Any

from launcher.backend.api import HttpError, Json
from launcher.gateway.limits import MOST_MESSAGES


def other_fields(body: Json, handled: list[str], refused: tuple[str, ...]) -> Json:
    """Fields of no dialect pass through, as they do on OpenAI's routes."""
    if asked := [name for name in refused if body.get(name)]:
        raise HttpError(400, f"{asked[0]} is not supported.", "unsupported_parameter", asked[0])
    return {name: value for name, value in body.items() if name not in (*handled, *refused)}


def listed(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list) or len(value) > MOST_MESSAGES:
        raise HttpError(400, f"{name} must be a list of at most {MOST_MESSAGES} entries.", param=name)
    return value


def object_at(body: Json, name: str) -> Json:
    value = body.get(name, {})
    if not isinstance(value, dict):
        raise HttpError(400, f"{name} must be an object.", param=name)
    return value


def unreadable(value: Any, name: str) -> HttpError:
    kind = value.get("type") if isinstance(value, dict) else None
    what = f"of the type {kind[:40]}" if isinstance(kind, str) else "of this shape"
    return HttpError(400, f"An entry {what} in {name} is incomplete or not supported.", param=name)


def as_content(parts: list[Json]) -> str | list[Json]:
    """Plain text where that is all, since some templates take nothing else."""
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def client_tools(body: Json, kind: str) -> list[Any]:
    """The request's tools, without those of other types, such as a web search: only a hosted model has it."""
    tools = listed(body.get("tools", []), "tools")
    return [tool for tool in tools if not isinstance(tool, dict) or tool.get("type") in (None, kind)]


def function_tool(name: str, given: Json, parameters: Any) -> Json:
    optional = {key: given[key] for key in ("description", "strict") if given.get(key)}
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, **optional, "parameters": schema}}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, parts: list[Json]) -> tuple[Json, list[Json]]:
    """A tool's message holds only text, so its images are left for a message of the user's."""
    text = as_content([part for part in parts if part["type"] == "text"])
    message = {"role": "tool", "tool_call_id": call_id, "content": text}
    return message, [part for part in parts if part["type"] != "text"]


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """Many templates allow only one, at the start. Later ones become the user's."""
    leading = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    texts = [message["content"] for message in messages[:leading]]
    if not all(isinstance(text, str) for text in texts):
        raise HttpError(400, "A system message must be text.")
    system = [{"role": "system", "content": "\n\n".join(filter(None, texts))}] if any(texts) else []
    return system + [{**it, "role": "user"} if it["role"] == "system" else it for it in messages[leading:]]
