"""Turns an Anthropic Messages request into OpenAI's chat."""

import json
from collections.abc import Iterator
from typing import Any

from launcher.backend.api import PREFILL, HttpError, Json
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

TRANSLATED = "messages system tools tool_choice thinking output_config output_format stop_sequences".split()
IGNORED = "model metadata service_tier cache_control context_management inference_geo speed n".split()
REFUSED = ("mcp_servers", "container")
BUDGETS = {"low": 2048, "medium": 16384}  # the largest budget_tokens that each effort stands for


def as_chat(body: Json) -> Json:
    fields = other_fields(body, TRANSLATED + IGNORED, REFUSED)
    turns = [{"role": "system", "content": body.get("system", "")}, *listed(body.get("messages"), "messages")]
    messages = with_one_system_message([message for turn in turns for message in _messages(turn)])
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        fields |= PREFILL
    if tools := list(map(_tool, client_tools(body, "custom"))):
        fields["tools"] = tools
    output_config = object_at(body, "output_config")
    return {
        **fields,
        **_tool_choice(body.get("tool_choice")),
        "messages": messages,
        "stop": body.get("stop_sequences"),
        "response_format": _format(output_config.get("format") or body.get("output_format")),
        "reasoning_effort": _effort(body, output_config.get("effort")),
    }


def _messages(turn: Any) -> Iterator[Json]:
    match turn:
        case {"role": "user" | "assistant" | "system" as role, "content": str(text)}:
            yield {"role": role, "content": text}
        case {"role": "assistant", "content": list(blocks)}:
            yield _assistant(blocks)
        case {"role": "user" | "system" as role, "content": list(blocks)}:
            parts: list[Json] = []
            for block in listed(blocks, "messages"):
                match block:
                    case {"type": "tool_result", "tool_use_id": str(call_id)}:
                        message, images = tool_result(call_id, _result_parts(block))
                        yield message
                        parts += images
                    case _:
                        parts.append(_part(block))
            if parts:
                yield {"role": role, "content": as_content(parts)}
        case _:
            problem = "Each message needs content, and the role user or assistant."
            raise HttpError(400, problem, param="messages")


def _result_parts(block: Json) -> list[Json]:
    given = block.get("content") or ""
    parts = [text_part(given)] if isinstance(given, str) else list(map(_part, listed(given, "messages")))
    return [text_part("Error:"), *parts] if block.get("is_error") else parts


def _assistant(blocks: list[Any]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in listed(blocks, "messages"):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append(tool_call(call_id, name, json.dumps(arguments, ensure_ascii=False)))
            case {"type": "redacted_thinking"}:
                pass  # Only its writer can read it.
            case _:
                raise unreadable(block, "messages")
    optional = {"reasoning_content": "\n".join(thoughts) or None, "tool_calls": calls or None}
    return {"role": "assistant", "content": "".join(texts), **optional}


def _part(block: Any) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text_part(text)
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return image_part(f"data:{kind};base64,{data}")
        case {"type": "image", "source": {"url": str(url)}}:
            return image_part(url)
    raise unreadable(block, "messages")


def _tool(tool: Any) -> Json:
    match tool:
        case {"name": str(name), "input_schema": dict(schema)}:
            return function_tool(name, tool, schema)
    raise unreadable(tool, "tools")


def _tool_choice(choice: Any) -> Json:
    chosen: str | Json
    match choice:
        case None:
            return {}
        case {"type": "auto" | "none" | "any" as kind}:
            chosen = "required" if kind == "any" else kind
        case {"type": "tool", "name": str(name)}:
            chosen = {"type": "function", "function": {"name": name}}
        case _:
            raise unreadable(choice, "tool_choice")
    if choice.get("disable_parallel_tool_use"):
        return {"tool_choice": chosen, "parallel_tool_calls": False}
    return {"tool_choice": chosen, "parallel_tool_calls": None}


def _format(given: Any) -> Json | None:
    match given:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema_format(schema)
    raise unreadable(given, "output_config")


def _effort(body: Json, asked: Any) -> Any:
    match body.get("thinking"):
        case None:
            return asked or body.get("reasoning_effort")
        case {"type": "disabled"}:
            return "none"
        case {"type": "enabled", "budget_tokens": int(budget)}:
            return next((effort for effort, most in BUDGETS.items() if budget <= most), "high")
        case {"type": "enabled" | "adaptive"}:
            return asked or "medium"
    raise unreadable(body["thinking"], "thinking")
