"""The tools of OpenAI's chat that engines do not know: custom tools, and a choice among allowed tools."""

from typing import Any

from launcher.backend.api import Delta, Events, Json, edit_deltas
from launcher.chat_formats.parts import tool_call
from launcher.gateway.dialects.client_tools import ClientTool, ClientTools, custom_arguments, custom_input


def with_functions_only(body: Json) -> tuple[Json, set[str]]:
    """The request with a function for each custom tool, and the names of those. Mistakes are left in."""
    fields = dict(body)
    custom = ClientTools()
    if isinstance(body.get("tools"), list):
        fields["tools"] = [_as_function(tool, custom) for tool in body["tools"]]
    if isinstance(body.get("messages"), list):
        fields["messages"] = list(map(_with_function_calls, body["messages"]))
    match body.get("tool_choice"), fields.get("tools"):
        case {"type": "custom", "custom": named}, _:
            fields["tool_choice"] = {"type": "function", "function": named}
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}, list(tools):
            names = set(map(_name, allowed))
            fields["tools"] = [tool for tool in tools if _name(tool) in names]
            fields["tool_choice"] = mode
    return fields, set(custom.functions)


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return None


def _as_function(tool: Any, custom: ClientTools) -> Any:
    match tool:
        case {"type": "custom", "custom": {"name": str(name)}}:
            return custom.functions[custom.add_custom(ClientTool(name, "custom"), tool["custom"])]
    return tool


def _with_function_calls(message: Any) -> Any:
    match message:
        case {"tool_calls": list(calls)}:
            return {**message, "tool_calls": list(map(_as_function_call, calls))}
    return message


def _as_function_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": str(name), "input": str(text)}}:
            return tool_call(call.get("id") or "", name, custom_arguments(text))
    return call


def with_custom_calls(events: Events, names: set[str]) -> Events:
    """Give calls to these functions the form of custom calls. Each is held until its reply ends."""
    held: dict[int, dict[int, list[Json]]] = {}  # the pieces, by reply and by call

    def edit(delta: Delta) -> None:
        calls = held.setdefault(delta.index, {})
        others = []
        for piece in delta.calls:
            if piece["index"] in calls or _name(piece) in names:
                calls.setdefault(piece["index"], []).append(piece)
            else:
                others.append(piece)
        delta.calls = others
        if delta.finish_reason:
            delta.calls += map(_custom_call, held.pop(delta.index).values())

    return edit_deltas(events, edit) if names else events


def _custom_call(pieces: list[Json]) -> Json:
    arguments = "".join((piece.get("function") or {}).get("arguments") or "" for piece in pieces)
    custom = {"name": _name(pieces[0]), "input": custom_input(arguments)}
    return {"index": pieces[0]["index"], "id": pieces[0]["id"], "type": "custom", "custom": custom}
