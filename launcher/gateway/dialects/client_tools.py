"""Offers every kind of tool that a client runs as a function, and remembers which kind each was."""

import json
from dataclasses import dataclass
from typing import Any

from launcher.backend.api import HttpError, Json
from launcher.gateway.checks.history import read_object
from launcher.gateway.limits import MOST_TOOLS

DEFAULT_NAMESPACE = "functions"  # OpenAI's name for the tools outside any other
SEPARATOR = "__"


@dataclass(frozen=True)
class ClientTool:
    """A tool as its client knows it."""

    name: str
    kind: str = "function"  # its `type`
    namespace: str = ""

    @property
    def qualified_name(self) -> str:
        if self.namespace in ("", DEFAULT_NAMESPACE):
            return self.name
        return self.namespace.removesuffix(SEPARATOR) + SEPARATOR + self.name.removeprefix(SEPARATOR)


class ClientTools:
    """The tools of one request, each under a function name of its own."""

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}  # those on offer, by name, as a chat's `tools`
        self._names: dict[ClientTool, str] = {}
        self._tools: dict[str, ClientTool] = {}
        self._namespaces: dict[str, list[str]] = {}

    def add(self, tool: ClientTool, definition: Json, parameters: Any) -> str:
        """Offer a tool, and return its function's name. A later definition replaces an earlier one."""
        if tool not in self._names:
            if len(self._names) == MOST_TOOLS:
                raise HttpError(400, f"A request may have {MOST_TOOLS} tools.", param="tools")
            name = tool.qualified_name
            while name in self._tools:
                name += "_"
            self._names[tool] = name
            self._tools[name] = tool
            self._namespaces.setdefault(tool.namespace, []).append(name)
        name = self._names[tool]
        self.functions[name] = function_tool(name, definition, parameters)
        return name

    def add_custom(self, tool: ClientTool, definition: Json) -> str:
        """Offer a tool that takes free text, as a function of one string."""
        description = "The tool's whole input, as plain text."
        match definition.get("format"):
            case {"definition": str(grammar)} | {"grammar": {"definition": str(grammar)}}:
                description += f" It must match this grammar:\n{grammar}"
        parameters = object_schema({"input": {"type": "string", "description": description}}, "input")
        return self.add(tool, definition, parameters)

    def function_name(self, tool: ClientTool) -> str:
        """The name that the model sees, also for a tool that is no longer offered."""
        return self._names.get(tool, tool.qualified_name)

    def names_in(self, namespace: str) -> list[str]:
        return self._namespaces.get(namespace, [])

    def called(self, function_name: str) -> ClientTool:
        return self._tools.get(function_name) or ClientTool(function_name)


def function_tool(name: str, given: Json, parameters: Any) -> Json:
    optional = {key: given[key] for key in ("description", "strict") if given.get(key)}
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, **optional, "parameters": schema}}


def object_schema(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def custom_arguments(text: str) -> str:
    """The arguments of the function that stands for a custom tool."""
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """A custom tool's input, even if the model chose another key or wrote no JSON."""
    match read_object(arguments):
        case {"input": str(text)}:
            return text
        case dict(others) if [type(value) for value in others.values()] == [str]:
            return "".join(others.values())
    return arguments


def not_offered(kind: str) -> HttpError:
    message = f"Tools of the type {kind[:40]} are not supported. Describe it as a function with a schema."
    return HttpError(400, message, "unsupported_parameter", "tools")
