"""Turns a request to /api/chat or /api/generate into OpenAI's fields. This needs no loaded model."""

import re
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import Required, TypedDict

from launcher.backend.api import HttpError, Json
from launcher.backend.api.request import PREFILL
from launcher.gateway.checks.normalize import schema_format
from launcher.gateway.checks.schema import Alternatives, Items, Listed, Object, validate
from launcher.gateway.dialects.ollama.context import unpack_context
from launcher.gateway.dialects.ollama.messages import as_content, as_messages, as_tools
from launcher.gateway.dialects.parsing import listed, other_fields

ONLY_TO_GENERATE = ("prompt", "suffix", "template", "raw", "images", "context")
ONLY_THE_PROMPT = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class Call(TypedDict, total=False):
    id: str | None
    function: Required[Object]


class Message(TypedDict, total=False):
    role: Required[str]
    content: str | None
    thinking: str | None
    images: Listed[str] | None
    tool_calls: Listed[Call] | None
    tool_name: str | None
    tool_call_id: str | None


class Tool(TypedDict):
    function: Object


class SharedFields(TypedDict, total=False):
    model: str
    stream: bool
    format: Literal["", "json"] | Object
    think: bool | Literal["low", "medium", "high", "max"]
    options: Object
    keep_alive: Any
    truncate: bool
    shift: bool  # A reply ends where the context does, and says so.
    logprobs: bool
    top_logprobs: Alternatives


@with_config(ConfigDict(strict=True))
class ChatFields(SharedFields, total=False):
    messages: Items[Message]
    tools: Items[Tool]
    system: str  # Some clients send it here too.


@with_config(ConfigDict(strict=True))
class GenerateFields(SharedFields, total=False):
    prompt: str
    suffix: str
    system: str
    template: str
    raw: bool
    images: Listed[str]
    context: Annotated[list[int], Field(fail_fast=True)]


CHAT_FIELDS = TypeAdapter(ChatFields)
GENERATE_FIELDS = TypeAdapter(GenerateFields)


def read_chat(body: Json) -> Json | None:
    """None for a request without messages, which only loads or unloads the model."""
    listed(body.get("messages", []), "messages")
    validate(body, CHAT_FIELDS)
    fields = other_fields(body, ChatFields.__annotations__, ONLY_TO_GENERATE)
    messages = as_messages(body.get("messages", []))
    if messages and messages[-1] == {"role": "assistant", "content": ""}:  # the place for the reply
        messages.pop()
    if not messages:
        return None
    if body.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": body["system"]})
    last = messages[-1]
    if last["role"] == "assistant" and not last.get("tool_calls"):
        fields |= PREFILL
    if body.get("tools"):
        fields["tools"] = as_tools(body["tools"])
    return {**fields, **_shared_fields(body, is_chat=True), "messages": messages}


def read_generate(body: Json) -> Json | None:
    """A chat of one turn; or a completion, if no chat template applies. None if there is no prompt."""
    validate(body, GENERATE_FIELDS)
    fields = other_fields(body, GenerateFields.__annotations__, ("messages", "tools"))
    if not any(body.get(name) for name in ("prompt", "suffix", "images")):
        return None
    template = body.get("template")
    if template and not ONLY_THE_PROMPT.fullmatch(template):
        message = 'A request cannot bring a template. Lay the prompt out yourself, and send "raw": true.'
        raise HttpError(400, message, "unsupported_parameter", "template")
    reason = next((name for name in ("raw", "suffix", "template") if body.get(name)), None)
    if reason is None:
        return {**fields, **_shared_fields(body, is_chat=True), "messages": _conversation(body)}
    for name in ("system", "context", "images", "think"):
        if body.get(name):
            message = f"With {reason} the chat template is not used, and {name} needs it. Leave one out."
            raise HttpError(400, message, "unsupported_parameter", name)
    if body.get("suffix"):
        fields["suffix"] = body["suffix"]
    return {**fields, **_shared_fields(body, is_chat=False), "prompt": body.get("prompt", "")}


def _conversation(body: Json) -> list[Json]:
    messages = unpack_context(body.get("context", []))
    if body.get("system"):
        turns = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": body["system"]}, *turns]
    return [*messages, {"role": "user", "content": as_content(body.get("prompt"), body.get("images"))}]


def _shared_fields(body: Json, is_chat: bool) -> Json:
    """The engine always streams, since only the first token shows how long the prompt took."""
    fields: Json = {"stream": True}
    wanted = body.get("format", "")
    if wanted in ("json", {}):
        fields["response_format"] = {"type": "json_object"}
    elif wanted:
        fields["response_format"] = schema_format(wanted)
    alternatives = body.get("top_logprobs", 0)
    if body.get("logprobs") and is_chat:
        fields |= {"logprobs": True, "top_logprobs": alternatives}
    elif body.get("logprobs"):
        fields["logprobs"] = alternatives
    elif alternatives:
        raise HttpError(400, "top_logprobs needs logprobs: true.", param="top_logprobs")
    return fields
