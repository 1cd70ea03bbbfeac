"""Renders a model's chat template in a sandbox, with what transformers offers to a template."""

import json
import re
import time
from collections.abc import Mapping
from concurrent.futures import TimeoutError as NoAnswer
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from launcher.process.probe import in_background

if TYPE_CHECKING:
    from jinja2 import Environment, Template

SECONDS = 10
LEFT_OUT = "it leaves the message out"
QUESTION = "What is a stoker?"
CONTENTS = (QUESTION, [{"type": "text", "text": QUESTION}])  # A vision model's may take only the second.
TOOL_NAME = "shovel_coal"
_PARAMETERS = {"type": "object", "properties": {"tons": {"type": "number", "description": "How much."}}}
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {"name": TOOL_NAME, "description": "Feeds it.", "parameters": _PARAMETERS},
    }
]
SPECIAL_TOKENS = {f"{kind}_token": f"<{kind}>" for kind in "bos eos unk sep pad cls mask".split()}
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")  # marks text for training


def why_not_rendered(template: str) -> str | None:
    """Why a template cannot render one user message, or None if it can."""
    try:
        return in_background(partial(_try_contents, template)).result(SECONDS)
    except NoAnswer:
        return f"it was still running after {SECONDS} s"


def sample_prompt(template: str, variables: Mapping[str, Any]) -> str:
    """The prompt for one user message; empty if the template cannot render it."""
    for content in CONTENTS:
        with suppress(Exception):
            return in_background(partial(_render, template, content, variables)).result(SECONDS)
    return ""


def shows_tools(template: str) -> bool:
    """Whether the prompt names the tools that a request offers."""
    if "tools" not in template:
        return False
    # A template that cannot render the sample may still take a client's own request.
    return TOOL_NAME in (sample_prompt(template, {"tools": SAMPLE_TOOLS}) or TOOL_NAME)


def variables_read(template: str) -> set[str]:
    from jinja2 import TemplateError, meta

    try:
        return meta.find_undeclared_variables(_environment().parse(_without_generation_tags(template)))
    except TemplateError:
        return set()


def _try_contents(template: str) -> str | None:
    faults = []
    for content in CONTENTS:
        try:
            text = _render(template, content, {})
        except Exception as error:  # A template is a program, and can raise anything.
            faults.append(f"it raises {str(error)[:200]!r}")
            continue
        if QUESTION in text:
            return None
        faults.append(LEFT_OUT)
    return faults[0]


def _render(template: str, content: Any, variables: Mapping[str, Any]) -> str:
    messages = [{"role": "user", "content": content}]
    usual = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    return compile_template(template).render({**SPECIAL_TOKENS, **usual, **variables})


@lru_cache(maxsize=32)
def compile_template(template: str) -> "Template":
    return _environment().from_string(_without_generation_tags(template))


def _without_generation_tags(template: str) -> str:
    """Put a block that does nothing in their place, so that the white space around them is treated alike."""
    return GENERATION_TAG.sub(lambda tag: tag[1] + ("endwith" if tag[2] else "with") + tag[3], template)


def _environment() -> "Environment":
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # A base model's plan is spared this import.

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": time.strftime}
    return environment


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML, and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: Any) -> NoReturn:
    raise ValueError(message)
