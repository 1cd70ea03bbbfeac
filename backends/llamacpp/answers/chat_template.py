"""The template that llama-server is given. It prints a prompt that the gateway has rendered.

The engine's Jinja differs from transformers', and it changes messages and tools before rendering them. But it
derives its parsers and grammars from the template, so the model's own stays in the file, in another branch.
"""

import os
import re
import secrets
from collections.abc import Mapping
from typing import Any

from launcher.backend import PromptTemplate, TemplateRefusal, markers_of
from launcher.backend.api import PREFILL, Json

# Each image is a message of its own, whose content the engine replaces with a marker. It removes a leading
# bos_token if its tokenizer adds one, but not from a variable of the request.
PRINT_PROMPT = """
    {%- if rendered is defined -%}
    {{- bos_token if rendered.bos == bos_token else rendered.bos -}}
    {%- for piece in rendered.pieces -%}
    {%- if not loop.first -%}
    {%- set image = messages[loop.index0].content -%}
    {%- if image is string -%}{{ image }}{%- else -%}{{ image[0].text }}{%- endif -%}
    {%- endif -%}
    {{- piece -}}
    {%- endfor -%}
    {%- if add_generation_prompt -%}{{ rendered.opening }}{%- endif -%}
    {%- else -%}
"""
TEXT_ONLY = "{% for message in messages %}{{ message.content }}{% endfor %}"
QUESTION = "Which way?"
ANSWER = "North."
MAY_THINK = re.compile("think|thought|reasoning", re.IGNORECASE)


def wrapper(jinja: str = TEXT_ONLY) -> str:
    return PRINT_PROMPT + jinja + "{%- endif -%}"


def has_plain_replies(template: PromptTemplate) -> bool:
    """Whether a reply without tools is only its text, after a thought that the gateway can separate."""
    markers = markers_of(template.jinja)
    if markers is None and MAY_THINK.search(template.jinja):
        return False
    question = {"role": "user", "content": QUESTION}
    answer = {"role": "assistant", "content": ANSWER}
    try:
        asked = template.render({"messages": [question]})
        answered = template.render({"messages": [question, answer], "add_generation_prompt": False})
    except TemplateRefusal:
        return False
    ignored = [r"\s"]
    if markers:
        ignored += [re.escape(markers.opener), re.escape(markers.closer)]
    opening = asked.partition(QUESTION)[2]
    before_answer = answered.partition(QUESTION)[2].partition(ANSWER)[0]
    return re.sub("|".join(ignored), "", opening) == re.sub("|".join(ignored), "", before_answer)


def wrapped_chat(template: PromptTemplate, fields: Mapping[str, Any]) -> Json:
    """The fields with which the wrapper prints this chat's prompt. Raises TemplateRefusal."""
    messages = fields["messages"]
    continued = []
    if fields.get("continue_final_message"):  # The engine lays that message out, so that its parser sees it.
        continued = [{**messages[-1], "role": "assistant"}]
        messages = messages[:-1] or [{"role": "user", "content": ""}]
    chat = {**fields, "messages": messages, "continue_final_message": False}
    images = [part for message in messages for part in _parts(message) if part["type"] != "text"]
    marker = secrets.token_hex()
    opens_turn = bool(continued) or fields.get("add_generation_prompt", True)
    prompt = _with_markers(template, {**chat, "add_generation_prompt": opens_turn}, marker, len(images))
    unopened = _with_markers(template, {**chat, "add_generation_prompt": False}, marker, len(images))
    history = os.path.commonprefix([prompt, unopened])  # noqa: RUF071  (These are texts, not paths.)
    bos = template.special_tokens.get("bos_token", "")
    if not history.startswith(bos):
        bos = ""
    rendered = {"bos": bos, "pieces": history[len(bos) :].split(marker), "opening": prompt[len(history) :]}
    if len(rendered["pieces"]) != len(images) + 1:
        raise TemplateRefusal("it does not show each image once")
    shown = [{"role": "user", "content": [image]} for image in images]
    ending = {"continue_final_message": False, "add_generation_prompt": True}
    return {
        "messages": [{"role": "user", "content": QUESTION}, *shown, *continued],
        "chat_template_kwargs": {**fields.get("chat_template_kwargs", {}), "rendered": rendered},
        **(PREFILL if continued else ending),
    }


def _with_markers(template: PromptTemplate, chat: Json, marker: str, images: int) -> str:
    """The prompt with a marker for each image. The engine writes all the tokens that stand for one."""
    if not images:
        return template.render(chat)
    if placeholder := _image_placeholder(template):
        prompt = template.render(chat)
        if prompt.count(placeholder) == images:
            return prompt.replace(placeholder, marker)
    as_text = {"type": "text", "text": marker}
    messages = []
    for message in chat["messages"]:
        if parts := _parts(message):
            message = {**message, "content": [part if part["type"] == "text" else as_text for part in parts]}
        messages.append(message)
    return template.render({**chat, "messages": messages})


def _image_placeholder(template: PromptTemplate) -> str:
    """What the template writes for an image. Empty if it knows none, as many in GGUF files do not."""
    parts = [{"type": "text", "text": QUESTION}, {"type": "image_url"}, {"type": "text", "text": ANSWER}]
    try:
        prompt = template.render({"messages": [{"role": "user", "content": parts}]})
    except TemplateRefusal:
        return ""
    placeholder = prompt.partition(QUESTION)[2].partition(ANSWER)[0].strip()
    return placeholder if placeholder.startswith(("<", "[")) else ""


def _parts(message: Mapping[str, Any]) -> list[Json]:
    content = message.get("content")
    return content if isinstance(content, list) else []
