"""The tools of OpenAI's Responses API as a chat's functions, and their calls in both directions."""

import json
from typing import Any

from launcher.backend.api import HttpError, Json
from launcher.gateway.checks.history import read_object
from launcher.gateway.dialects import typed_tools
from launcher.gateway.dialects.client_tools import (
    ClientTool,
    ClientTools,
    custom_arguments,
    custom_input,
    not_offered,
)
from launcher.gateway.dialects.parsing import listed, unreadable
from launcher.gateway.limits import LONGEST_NAME

HOSTED = tuple(
    "web_search file_search code_interpreter image_generation mcp clock programmatic_tool_calling".split()
)
ARGUMENT_KEYS = ("action", "actions", "operation", "arguments")  # where typed calls have their arguments
LONGEST_NAMESPACE_NOTE = 200  # characters of its description, which each of its tools repeats


def add_tools(tools: ClientTools, given: Any, namespace: str = "", about: str = "") -> list[str]:
    """Offer the tools that the client runs, and return their names. `about` describes their namespace."""
    names = []
    for tool in listed(given, "tools"):
        match tool:
            case {"type": "namespace", "name": str(name), "tools": inner} if not namespace:
                if len(name) > LONGEST_NAME:
                    raise HttpError(
                        400, f"A namespace's name may have {LONGEST_NAME} characters.", param="tools"
                    )
                names += add_tools(tools, inner, name, str(tool.get("description") or ""))
            case {"type": "function", "name": str(name)}:
                own = ClientTool(name, "function", namespace)
                names.append(tools.add(own, _with(about, tool), tool.get("parameters")))
            case {"type": "custom", "name": str(name)}:
                names.append(tools.add_custom(ClientTool(name, "custom", namespace), _with(about, tool)))
            case {"type": str()} if _is_hosted(tool):
                pass
            case {"type": str(kind)} if kind in typed_tools.RESPONSES:
                function = typed_tools.RESPONSES[kind] | {key: it for key, it in tool.items() if it}
                names.append(tools.add(ClientTool(kind, kind), function, function["parameters"]))
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                raise not_offered(kind)
            case _:
                raise unreadable(tool, "tools")
    return names


def _with(about: str, tool: Json) -> Json:
    """A function has no place for its namespace's description but its own."""
    own = tool.get("description") or ""
    if not about or not isinstance(own, str):
        return tool
    return {**tool, "description": f"{own}\n({about[:LONGEST_NAMESPACE_NOTE]})".lstrip()}


def _is_hosted(tool: Json) -> bool:
    match tool:
        case {"type": "tool_search"}:
            return tool.get("execution") != "client"
        case {"type": "shell", "environment": {"type": place}}:
            return bool(place != "local")
    return bool(tool["type"].startswith(HOSTED))


def names_of(tools: ClientTools, reference: Any) -> list[str]:
    """The functions that a reference to a tool or a namespace stands for."""
    match reference:
        case {"type": "namespace", "name": str(namespace)}:
            return tools.names_in(namespace)
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            return [tools.function_name(ClientTool(name, kind, _namespace(reference)))]
        case {"type": str(kind)} if kind in typed_tools.RESPONSES:
            return [tools.function_name(ClientTool(kind, kind))]
    return []


def read_call(tools: ClientTools, item: Json) -> tuple[str, str]:
    """The function's name and arguments for a call in the history."""
    match item:
        case {"type": "function_call", "name": str(name)}:
            tool = ClientTool(name, "function", _namespace(item))
            arguments = item.get("arguments") or "{}"
        case {"type": "custom_tool_call", "name": str(name), "input": str(text)}:
            tool = ClientTool(name, "custom", _namespace(item))
            arguments = custom_arguments(text)
        case {"type": "function_call" | "custom_tool_call"}:
            raise unreadable(item, "input")
        case _:
            kind = item["type"].removesuffix("_call")
            tool = ClientTool(kind, kind)
            arguments = next((item[key] for key in ARGUMENT_KEYS if item.get(key)), {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return tools.function_name(tool), arguments


def call_item(tool: ClientTool, arguments: str) -> Json:
    """The output item for the model's call, without its ids.

    A typed call that lacks what its type needs stays a function call, to which a client can object.
    """
    named = {"name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
    given = read_object(arguments) or {}
    match tool.kind, given:
        case "custom", _:
            return {"type": "custom_tool_call", **named, "input": custom_input(arguments)}
        case "tool_search", _ if given:
            return {"type": "tool_search_call", "execution": "client", "arguments": given}
        case "local_shell", {"command": list()}:
            return {"type": "local_shell_call", "action": {"env": {}, **given, "type": "exec"}}
        case "shell", {"commands": list()}:
            return {"type": "shell_call", "action": given}
        case "apply_patch", (
            {"type": "delete_file", "path": str()}
            | {"type": "create_file" | "update_file", "path": str(), "diff": str()}
        ):
            return {"type": "apply_patch_call", "operation": given}
    return {"type": "function_call", **named, "arguments": arguments}


def _namespace(entry: Json) -> str:
    return str(entry.get("namespace") or "")
