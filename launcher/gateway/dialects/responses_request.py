"""Turns an OpenAI Responses request into OpenAI's chat."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from launcher.backend.api import HttpError, Json
from launcher.chat_formats.parts import image_part, text_part, tool_call
from launcher.gateway.checks.normalize import schema_format
from launcher.gateway.checks.schema import Count, Items, Object
from launcher.gateway.dialects.client_tools import ClientTools
from launcher.gateway.dialects.parsing import (
    as_content,
    described,
    file_part,
    listed,
    other_fields,
    tool_result,
    unreadable,
    with_one_system_message,
)
from launcher.gateway.dialects.responses_tools import add_tools, names_of, read_call

REFUSED = ("background", "background_options", "conversation", "prompt", "moderation")
INCLUDE_LOGPROBS = "message.output_text.logprobs"
TRANSLATED_PARTS = ("text", "input_text", "output_text", "refusal", "image_url")
NOT_SPOKEN = ("additional_tools", "configuration_update", "compaction_trigger")


class Reasoning(TypedDict, total=False):
    effort: str | None
    summary: str | None


class Text(TypedDict, total=False):
    format: Object | None
    verbosity: str | None


@with_config(ConfigDict(strict=True))
class Fields(TypedDict, total=False):
    """The fields that a chat does not have, or has in another form."""

    input: str | list[Any]
    instructions: str
    tools: Items[Object]
    tool_choice: Literal["none", "auto", "required"] | Object
    text: Text
    reasoning: Reasoning
    max_output_tokens: Annotated[Count, Field(ge=1)]
    previous_response_id: str
    store: bool
    include: Items[str]
    model: str
    n: int
    background: bool
    # Hints that change no reply of this server.
    metadata: Object
    client_metadata: Object
    stream_options: Object
    truncation: Literal["auto", "disabled"]
    context_management: Items[Object]
    max_tool_calls: Count  # counts only hosted tools
    prompt_cache_key: str
    prompt_cache_retention: str
    prompt_cache_options: Object
    safety_identifier: str
    service_tier: str
    user: str
    access_programs: Object
    storage_routing: Any
    image: Object


FIELDS = TypeAdapter(Fields)


def as_chat(body: Json, items: list[Any], tools: ClientTools) -> Json:
    """`body` fits `FIELDS`, and `items` are the whole conversation. Its tools are added to `tools`."""
    fields = other_fields(body, Fields.__annotations__, REFUSED)
    match items:
        case [*_, {"type": "compaction_trigger"}]:
            message = "This server does not compact a conversation. Ask the model for a summary."
            raise HttpError(400, message, "unsupported_parameter", "input")
    offered = _offered(body, items, tools)
    messages = [{"role": "system", "content": body.get("instructions", "")}]
    for item in items:
        _add_item(messages, item, tools)
    if body.get("top_logprobs") or INCLUDE_LOGPROBS in body.get("include", ()):
        fields["logprobs"] = True
    translated = {
        **_choice(body.get("tool_choice"), offered, tools),
        "max_tokens": body.get("max_output_tokens"),
        "response_format": _format(_setting(body, items, "text", "format")),
        "reasoning_effort": _setting(body, items, "reasoning", "effort"),
    }
    fields |= {name: value for name, value in translated.items() if value is not None}
    return {**fields, "messages": with_one_system_message(messages)}


def _setting(body: Json, items: list[Any], group: str, name: str) -> Any:
    """The request's own value, unless an item of the conversation updates it."""
    value = body.get(group, {}).get(name)
    for item in items:
        match item:
            case {"type": "configuration_update"} if isinstance(item.get(group), dict):
                value = item[group].get(name) or value
    return value


def _offered(body: Json, items: list[Any], tools: ClientTools) -> list[Json]:
    """The request's tools, and those that its items add or remove."""
    add_tools(tools, body.get("tools", []))
    removed: set[str] = set()
    for item in items:
        match item:
            case {"type": "additional_tools" | "tool_search_output", "tools": list(found)}:
                add_tools(tools, found)
            case {"type": "configuration_update", "tools": dict(update)}:
                if "replace" in update:
                    removed = set(tools.functions)
                for reference in listed(update.get("remove") or [], "input"):
                    removed.update(names_of(tools, reference))
                for entry in listed(update.get("replace") or update.get("add") or [], "input"):
                    match entry:
                        case {"definition": tool}:
                            removed.difference_update(add_tools(tools, [tool]))
                        case {"reference": reference}:
                            removed.difference_update(names_of(tools, reference))
    return [function for name, function in tools.functions.items() if name not in removed]


def _choice(choice: Any, offered: list[Json], tools: ClientTools) -> Json:
    match choice:
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
            names = {name for reference in listed(allowed, "tools") for name in names_of(tools, reference)}
            offered = [tool for tool in offered if tool["function"]["name"] in names]
            choice = mode
        case dict():
            named = names_of(tools, choice)
            if len(named) != 1:
                raise unreadable(choice, "tool_choice")
            choice = {"type": "function", "function": {"name": named[0]}}
    if not offered and choice in ("auto", "none"):
        return {}
    return {"tools": offered or None, "tool_choice": choice}


def _add_item(messages: list[Json], item: Any, tools: ClientTools) -> None:
    match item:
        case {"type": str(kind)} if kind in NOT_SPOKEN:
            pass
        case {"role": "assistant"}:
            _add_answer(messages, _parts(item.get("content")))
        case {"role": "user" | "system" | "developer" as role}:
            role = role.replace("developer", "system")
            content = None if item.get("content") is None else as_content(_parts(item["content"]))
            messages.append({"role": role, "content": content})
        case {"type": "reasoning"}:
            if thought := as_content(_parts(item.get("content") or item.get("summary"))):
                _assistant(messages)["reasoning_content"] = thought
        case {"type": str(kind), "call_id": str(call_id)} if kind.endswith("_call"):
            _assistant(messages).setdefault("tool_calls", []).append(
                tool_call(call_id, *read_call(tools, item))
            )
        case {"type": str(kind)} if kind.endswith("_call_output"):
            call_id = str(item.get("call_id") or item.get("id") or "")
            messages.append(tool_result(call_id, _parts(item.get("output"))))
        case {"type": "tool_search_output", "call_id": str(call_id), "tools": list(found)}:
            names = add_tools(ClientTools(), found)
            messages.append(tool_result(call_id, [text_part(f"Found tools: {', '.join(names) or 'none'}")]))
        case {"type": "agent_message", "content": list(content)}:
            sender = text_part(f"From the agent {item.get('author')}:")
            messages.append({"role": "user", "content": as_content([sender, *_parts(content)])})
        case {"type": "message" | "function_call" | "custom_tool_call"}:
            raise unreadable(item, "input")
        case {"type": "image_generation_call"}:  # Its result is the picture.
            _add_answer(messages, [text_part(described({**item, "result": None}))])
        case {"type": str(kind)} if kind.endswith("_call"):  # A hosted tool has run.
            _add_answer(messages, [text_part(described(item))])
        case {"type": str()}:
            messages.append({"role": "user", "content": described(item)})
        case _:
            raise unreadable(item, "input")


def _assistant(messages: list[Json]) -> Json:
    """A thought, a text and calls that follow each other are one message of a chat."""
    if messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _add_answer(messages: list[Json], parts: list[Json]) -> None:
    if messages[-1]["content"]:
        messages.append({"role": "assistant", "content": ""})
    _assistant(messages)["content"] = as_content(parts)


def _parts(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    if isinstance(content, dict):  # such as a screenshot
        return [_part({"type": "output", **content})]
    return list(map(_part, listed([] if content is None else content, "input")))


def _part(part: Any) -> Json:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"image_url": str(url) | {"url": str(url)}}:
            return image_part(url)
        case {"type": "input_file" | "input_image"} | {"file_id": str()}:
            name = part.get("filename") or part.get("file_url") or part.get("file_id")
            return file_part(name, part.get("file_data"))
        case {"type": "input_audio" | "input_video" as kind}:
            return file_part(kind.removeprefix("input_"))
        case {"type": str(kind)} if kind not in TRANSLATED_PARTS:
            return text_part(described(part))
        case dict() if part and "type" not in part:  # such as the streams and the outcome of a shell command
            return text_part(described({"type": "output", **part}))
    raise unreadable(part, "input")


def _format(given: Any) -> Json | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema_format(schema, given.get("name") or "reply")
    raise unreadable(given, "text")
