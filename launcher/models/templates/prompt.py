"""Lays a chat out as the text that the model reads, exactly as transformers does."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from launcher.chat_formats.reasoning_parser import THINK, markers_of
from launcher.chat_formats.tool_formats import ToolFormat, tool_format_of
from launcher.models.templates.rendering import compile_template

Json = dict[str, Any]

END_MARK = "STOKER_CONTINUES_HERE "  # Its space shows whether the template trims a message.
OWN_VARIABLES = frozenset(
    """messages tools add_generation_prompt continue_final_message tokenize chat_template conversation
    self""".split()
)


class TemplateRefusal(Exception):
    """The template cannot lay out these messages."""


@dataclass(frozen=True)
class PromptTemplate:
    jinja: str
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # bos_token, eos_token, ...
    jinja_for_tools: str | None = None  # if the model has a second template, for requests with tools
    takes_parts: bool = False  # content is always a list of parts, as a vision model's processor gives it

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        return tool_format_of(self.jinja_for_tools or self.jinja)

    def render(self, fields: Mapping[str, Any]) -> str:
        """The prompt for a chat's OpenAI fields. Raises TemplateRefusal."""
        variables = fields.get("chat_template_kwargs") or {}
        if reserved := OWN_VARIABLES & variables.keys():
            raise TemplateRefusal(f"chat_template_kwargs cannot set {min(reserved)}")
        tools = None
        if fields.get("tools") and fields.get("tool_choice") != "none":
            tools = fields["tools"]
        jinja = self.jinja_for_tools if tools and self.jinja_for_tools else self.jinja
        messages = [self._message(message) for message in fields["messages"]]
        continues = bool(fields.get("continue_final_message"))
        if continues:
            _mark_end(messages[-1])
        try:
            text = compile_template(jinja).render(
                {"documents": None, **self.special_tokens, **variables},
                messages=messages,
                tools=tools,
                add_generation_prompt=fields.get("add_generation_prompt", not continues),
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRefusal(str(error)[:500]) from error
        return _cut_at_mark(text) if continues else text

    def render_resumed(self, fields: Mapping[str, Any]) -> str:
        """The prompt, and then the last message as the model wrote it, which a template might change."""
        *earlier, begun = fields["messages"]
        new_turn = {"continue_final_message": False, "add_generation_prompt": True}
        prompt = self.render({**fields, **new_turn, "messages": earlier})
        thought = begun.get("reasoning_content")
        if not thought:
            return prompt + str(begun["content"])
        markers = markers_of(self.jinja) or THINK
        opener = "" if markers.is_open(prompt) else markers.opener
        answer = markers.closer + begun["content"] if begun["content"] else ""
        return f"{prompt}{opener}{thought}{answer}"

    def _message(self, given: Mapping[str, Any]) -> Json:
        message = {key: value for key, value in given.items() if value is not None}
        message["content"] = self._content(given.get("content") or "")
        if thought := message.get("reasoning_content") or message.get("reasoning"):
            message = {"thinking": thought, **message, "reasoning_content": thought}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = list(map(_with_parsed_arguments, calls))
        return message

    def _content(self, content: str | list[Json]) -> str | list[Json]:
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        parts = []
        for part in content:
            if part["type"] == "text":
                parts.append({"type": "text", "text": part["text"]})
            else:
                parts.append({"type": part["type"].removesuffix("_url")})
        if self.takes_parts or any(part["type"] != "text" for part in parts):
            return parts
        return "\n".join(part["text"] for part in parts)


def _with_parsed_arguments(call: Json) -> Json:
    """OpenAI sends arguments as JSON text, and templates want the object."""
    arguments = call["function"].get("arguments") or "{}"
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise TemplateRefusal("the arguments of a tool call are not JSON") from error
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _mark_end(message: Json) -> None:
    if isinstance(message["content"], str):
        message["content"] += END_MARK
        return
    texts = [part for part in message["content"] if part["type"] == "text"]
    if not texts:
        raise TemplateRefusal("the last message has no text to continue")
    texts[-1]["text"] += END_MARK


def _cut_at_mark(text: str) -> str:
    before, found, after = text.rpartition(END_MARK.rstrip())
    if not found:
        raise TemplateRefusal("it leaves out the message that is to be continued")
    return before if after.startswith(" ") else before.rstrip()
