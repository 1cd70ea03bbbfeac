"""Turns an OpenAI Responses request into OpenAI's chat."""

from typing import Any

from launcher.backend.api import Json
from launcher.gateway.checks.normalize import schema_format
from launcher.gateway.dialects.parsing import (
    as_content,
    client_tools,
    function_tool,
    image_part,
    listed,
    object_at,
    other_fields,
    text_part,
    tool_call,
    tool_result,
    unreadable,
    with_one_system_message,
)

TRANSLATED = (
    "input instructions tools tool_choice text reasoning max_output_tokens previous_response_id".split()
)
IGNORED = """model store metadata include truncation max_tool_calls stream_options client_metadata
    prompt_cache_options context_management n""".split()
REFUSED = ("background", "conversation", "prompt")
INCLUDE_LOGPROBS = "message.output_text.logprobs"


def as_chat(body: Json, items: list[Any]) -> Json:
    """`items` are the whole conversation."""
    fields = other_fields(body, TRANSLATED + IGNORED, REFUSED)
    messages = [{"role": "system", "content": body.get("instructions", "")}]
    for item in items:
        _add_item(messages, item)
    if body.get("top_logprobs") or INCLUDE_LOGPROBS in listed(body.get("include", []), "include"):
        fields["logprobs"] = True
    return {
        **fields,
        **_tools(body),
        "messages": with_one_system_message(messages),
        "max_tokens": body.get("max_output_tokens", body.get("max_tokens")),
        "response_format": _format(object_at(body, "text").get("format")),
        "reasoning_effort": object_at(body, "reasoning").get("effort"),
    }


def _add_item(messages: list[Json], item: Any) -> None:
    match item:
        case {
            "type": "function_call",
            "call_id": str(call_id),
            "name": str(name),
            "arguments": str(arguments),
        }:
            _assistant(messages).setdefault("tool_calls", []).append(tool_call(call_id, name, arguments))
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            message, images = tool_result(call_id, _parts(output))
            messages += [message, {"role": "user", "content": images}] if images else [message]
        case {"type": "reasoning"}:
            if thought := as_content(_parts(item.get("content") or item.get("summary") or [])):
                _assistant(messages)["reasoning_content"] = thought
        case {"role": "assistant", "content": content}:
            if messages[-1]["content"]:
                messages.append({"role": "assistant", "content": ""})
            _assistant(messages)["content"] = as_content(_parts(content))
        case {"role": "user" | "system" | "developer" as role, "content": content}:
            role = role.replace("developer", "system")
            messages.append({"role": role, "content": as_content(_parts(content))})
        case _:
            raise unreadable(item, "input")


def _assistant(messages: list[Json]) -> Json:
    """A thought, a text and calls that follow each other are one message of a chat."""
    if messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _parts(content: Any) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else list(map(_part, listed(content, "input")))


def _part(part: Any) -> Json:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"image_url": str(url) | {"url": str(url)}}:
            return image_part(url)
    raise unreadable(part, "input")


def _tools(body: Json) -> Json:
    tools = list(map(_tool, client_tools(body, "function")))
    choice = body.get("tool_choice")
    match choice:
        case {"type": "function", "name": str(name)}:
            choice = {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            names = {_tool(tool)["function"]["name"] for tool in allowed}
            tools, choice = [tool for tool in tools if tool["function"]["name"] in names], mode
        case dict():
            raise unreadable(choice, "tool_choice")
    if not tools and choice in ("auto", "none"):
        return {}
    return {"tools": tools or None, "tool_choice": choice}


def _tool(tool: Any) -> Json:
    match tool:
        case {"type": "function", "name": str(name)}:
            return function_tool(name, tool, tool.get("parameters"))
    raise unreadable(tool, "tools")


def _format(given: Any) -> Json | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema_format(schema, given.get("name") or "reply")
    raise unreadable(given, "text")
