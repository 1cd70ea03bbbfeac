"""Writes tool calls as a model would, for chat templates that offer tools but cannot show a call."""

import json
from typing import Any

Function = dict[str, Any]  # its name, and its arguments as the text of a JSON object


def write_calls(functions: list[Function], template: str) -> str:
    """In the format of the template's family; otherwise in Hermes's, which is the commonest."""
    if "<|tool_list_start|>" in template or "List of tools: [" in template:  # LFM2
        return f"<|tool_call_start|>[{', '.join(map(_as_python, functions))}]<|tool_call_end|>"
    if "<|tool_calls_section_begin|>" in template:  # Kimi K2
        calls = "".join(_as_kimi(function, number) for number, function in enumerate(functions))
        return f"<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>"
    if "respond only with <|tool_call|>" in template:  # Granite 3
        return f"<|tool_call|>[{', '.join(map(_as_json, functions))}]"
    return "\n".join(f"<tool_call>\n{_as_json(function)}\n</tool_call>" for function in functions)


def _as_json(function: Function) -> str:
    name = json.dumps(function["name"], ensure_ascii=False)
    return f'{{"name": {name}, "arguments": {function["arguments"]}}}'


def _as_python(function: Function) -> str:
    arguments = json.loads(function["arguments"])
    return f"{function['name']}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


def _as_kimi(function: Function, number: int) -> str:
    name = f"functions.{function['name']}:{number}"
    return f"<|tool_call_begin|>{name}<|tool_call_argument_begin|>{function['arguments']}<|tool_call_end|>"
