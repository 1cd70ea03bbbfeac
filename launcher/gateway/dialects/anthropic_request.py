"""Turns an Anthropic Messages request into OpenAI's chat."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import Required, TypedDict

from launcher.backend.api import PREFILL, HttpError, Json
from launcher.chat_formats.parts import image_part, text_part, tool_call
from launcher.gateway.checks.normalize import schema_format
from launcher.gateway.checks.schema import Count, Items, Object, Stop, validate
from launcher.gateway.dialects import typed_tools
from launcher.gateway.dialects.client_tools import ClientTool, ClientTools, not_offered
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
from launcher.gateway.limits import MOST_STOPS

REFUSED = ("mcp_servers", "container", "compaction", "thread")
BUDGETS = {"low": 2048, "medium": 16384}  # the largest budget_tokens that each effort stands for
HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor", "mcp_toolset")
TRANSLATED_BLOCKS = ("text", "image", "document", "search_result")
# Claude Code starts its system prompt with this line. It changes, so the prefix cache would never match.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class ToolChoice(TypedDict, total=False):
    type: Required[Literal["auto", "none", "any", "tool"]]
    name: str
    disable_parallel_tool_use: bool | None


class Thinking(TypedDict, total=False):
    type: Required[Literal["enabled", "disabled", "adaptive", "between_tools"]]
    budget_tokens: Count | None


class OutputConfig(TypedDict, total=False):
    effort: str | None
    format: Object | None


@with_config(ConfigDict(strict=True))
class Fields(TypedDict, total=False):
    """The fields that a chat does not have, or has in another form."""

    messages: Required[list[Any]]
    system: str | Items[Object]
    tools: Items[Object]
    tool_choice: ToolChoice
    thinking: Thinking
    output_config: OutputConfig
    output_format: Object
    stop_sequences: Annotated[Items[Stop], Field(max_length=MOST_STOPS)]
    model: str
    n: int
    # Hints that change no reply of this server.
    metadata: Object
    cache_control: Object
    context_management: Object
    diagnostics: Object
    resumption: Object
    billing_policy: Any
    fallbacks: str | list[Any]
    fallback_credit_token: str | Object
    server_timeout_minutes: int
    service_tier: str
    inference_geo: str
    speed: str
    betas: Items[str]


FIELDS = TypeAdapter(Fields)


def as_chat(body: Json) -> Json:
    validate(body, FIELDS)
    fields = other_fields(body, Fields.__annotations__, REFUSED)
    turns = listed(body["messages"], "messages")
    system = {"role": "system", "content": body.get("system", "")}
    messages = [message for turn in [system, *_since_compaction(turns)] for message in _messages(turn)]
    if messages and isinstance(messages[0]["content"], str) and messages[0]["role"] == "system":
        messages[0]["content"] = BILLING_HEADER.sub("", messages[0]["content"])
    messages = with_one_system_message(messages)
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        fields |= PREFILL
    if tools := _tools(body.get("tools", []), turns):
        fields["tools"] = tools
    output_config = body.get("output_config", {})
    translated = {
        **_tool_choice(body.get("tool_choice")),
        "stop": body.get("stop_sequences"),
        "response_format": _format(output_config.get("format") or body.get("output_format")),
        "reasoning_effort": _effort(body.get("thinking"), output_config.get("effort")),
    }
    return {**fields, "messages": messages, **{name: it for name, it in translated.items() if it is not None}}


def _blocks(turn: Any) -> list[Any]:
    match turn:
        case {"content": list(blocks)}:
            return listed(blocks, "messages")
    return []


def _since_compaction(turns: list[Any]) -> list[Any]:
    """A compaction block's summary stands for everything before it."""
    kept: list[Any] = []
    for turn in turns:
        blocks = _blocks(turn)
        start = 0
        for position, block in enumerate(blocks):
            match block:
                case {"type": "compaction", "content": str(summary)}:
                    kept = [{"role": "user", "content": summary}]
                    start = position + 1
        if not start:
            kept.append(turn)
        elif blocks[start:]:
            kept.append({**turn, "content": blocks[start:]})
    return kept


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
                        error = [text_part("Error:")] if block.get("is_error") else []
                        yield tool_result(call_id, error + _parts(block.get("content") or ""))
                    case _:
                        parts += _parts([block])
            if parts or not blocks:
                yield {"role": role, "content": as_content(parts)}
        case {"role": "user" | "assistant" | "system" as role} if turn.get("content") is None:
            yield {"role": role, "content": None if role == "user" else ""}
        case _:
            problem = "Each message needs content, and the role user or assistant."
            raise HttpError(400, problem, param="messages")


def _assistant(blocks: list[Any]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
                calls.append(tool_call(call_id, name, arguments))
            case {"type": "redacted_thinking" | "compaction" | "fallback"}:
                pass  # Only their writer can read these.
            case {"type": str(kind)} if kind not in ("text", "thinking", "tool_use"):
                texts.append(f"{described(block)}\n")
            case _:
                raise unreadable(block, "messages")
    optional = {"reasoning_content": "\n".join(thoughts) or None, "tool_calls": calls or None}
    return {"role": "assistant", "content": "".join(texts), **optional}


def _parts(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for block in listed(content, "messages"):
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append(text_part(text))
            case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
                parts.append(image_part(f"data:{kind};base64,{data}"))
            case {"type": "image", "source": {"url": str(url)}}:
                parts.append(image_part(url))
            case {"type": "document", "source": {"type": "text", "data": inner} | {"content": inner}}:
                parts += _headings(block, "title", "context") + _parts(inner)
            case {"type": "image" | "document", "source": {"type": "base64" | "url" | "file"} as source}:
                parts.append(file_part(block.get("title") or source.get("url") or source.get("file_id")))
            case {"type": "search_result", "content": inner}:
                parts += _headings(block, "title", "source") + _parts(inner)
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts.append(text_part(f"The tool {name} is available."))
            case {"type": str(kind)} if kind not in TRANSLATED_BLOCKS:
                parts.append(text_part(described(block)))
            case _:
                raise unreadable(block, "messages")
    return parts


def _headings(block: Json, *keys: str) -> list[Json]:
    return [text_part(block[key]) for key in keys if isinstance(block.get(key), str)]


def _tools(given: list[Any], turns: list[Any]) -> list[Json]:
    """The request's tools, after the changes that its messages make."""
    tools = ClientTools()
    for tool in given:
        _add_tool(tools, tool)
    removed = set()
    for block in (block for turn in turns for block in _blocks(turn)):
        match block:
            case {"type": "tool_addition", "tool": {"definition": tool}}:
                removed.discard(_add_tool(tools, tool))
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                removed.discard(name)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                removed.add(name)
    return [function for name, function in tools.functions.items() if name not in removed]


def _add_tool(tools: ClientTools, tool: Any) -> str:
    """Returns its name. A hosted tool is left out."""
    match tool:
        case {"type": str(kind)} if kind.startswith(HOSTED_TOOLS):
            return ""
        case {"name": str(name), "input_schema": dict(schema)}:
            tools.add(ClientTool(name), tool, schema)
        case {"name": str(name), "type": str(kind)} if kind.rpartition("_")[0] in typed_tools.ANTHROPIC:
            function = typed_tools.ANTHROPIC[kind.rpartition("_")[0]]
            tools.add(ClientTool(name), {**tool, **function}, function["parameters"])
        case {"type": str(kind)} if kind != "custom":
            raise not_offered(kind)
        case _:
            raise unreadable(tool, "tools")
    return name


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
    return {"tool_choice": chosen}


def _format(given: Any) -> Json | None:
    match given:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema_format(schema)
    raise unreadable(given, "output_config")


def _effort(thinking: Any, asked: str | None) -> str | None:
    match thinking:
        case None:
            return asked
        case {"type": "disabled"}:
            return "none"
        case {"type": "enabled", "budget_tokens": int(budget)}:
            return next((effort for effort, most in BUDGETS.items() if budget <= most), "high")
    return asked or "medium"
