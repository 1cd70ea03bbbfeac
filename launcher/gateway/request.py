"""The one request that every dialect becomes: OpenAI's fields, valid, and each spelt in one way."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from launcher.gateway import limits
from launcher.gateway.errors import HttpError
from launcher.gateway.media import check_content
from launcher.gateway.schema import validate
from launcher.gateway.upstream import Upstream

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; each engine has another
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
LLAMACPP_SPELLINGS = {"n_predict": "max_tokens", "n_cmpl": "n"}
# From vLLM's old names and llama.cpp's, to keys of `structured_outputs`.
CONSTRAINT_SPELLINGS = {
    "guided_json": "json",
    "json_schema": "json",
    "guided_choice": "choice",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "grammar": "grammar",
}


@dataclass(frozen=True)
class Request:
    fields: Mapping[str, Any]
    id: str = ""
    media_parts: int = 0
    names_stop: bool = False  # the reply must say which stop string ended it

    @property
    def is_chat(self) -> bool:
        return "messages" in self.fields

    @property
    def route(self) -> str:
        return CHAT if self.is_chat else COMPLETIONS

    @property
    def streams(self) -> bool:
        return bool(self.fields.get("stream"))

    @property
    def wants_usage(self) -> bool:
        return bool(self.fields.get("stream_options", {}).get("include_usage"))

    @property
    def prompts(self) -> list[Any]:
        """Of a completion. Each is text or token ids."""
        given = self.fields["prompt"]
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    @property
    def choices(self) -> int:
        return int(self.fields.get("n", 1)) * (1 if self.is_chat else len(self.prompts))

    @property
    def characters(self) -> int:
        """Of the prompt's text, without images. A token id counts as four."""
        if not self.is_chat:
            return sum(len(prompt) * (1 if isinstance(prompt, str) else 4) for prompt in self.prompts)
        contents = (message.get("content") or "" for message in self.fields["messages"])
        texts = (
            part for content in contents for part in ([content] if isinstance(content, str) else content)
        )
        length = sum(len(part if isinstance(part, str) else part.get("text") or "") for part in texts)
        return length + len(str(self.fields.get("tools", "")))

    @property
    def offers_tools(self) -> bool:
        return bool(self.fields.get("tools")) and self.fields.get("tool_choice") != "none"

    @property
    def forces_tool(self) -> bool:
        return self.fields.get("tool_choice", "auto") not in ("auto", "none")

    @property
    def named_tool(self) -> str | None:
        choice = self.fields.get("tool_choice")
        return choice["function"]["name"] if isinstance(choice, dict) else None

    @property
    def is_constrained(self) -> bool:
        return self.forces_tool or bool(self.fields.keys() & {"response_format", "structured_outputs"})

    @property
    def only_named_tool(self) -> dict[str, Any]:
        """The fields that offer the named tool alone; none if no tool is named."""
        if not self.named_tool:
            return {}
        tools = [tool for tool in self.fields["tools"] if tool["function"]["name"] == self.named_tool]
        return {"tools": tools, "parallel_tool_calls": False}

    def changed(self, **fields: Any) -> "Request":
        return replace(self, fields={**self.fields, **fields})


def schema_format(schema: dict[str, Any], name: str = "reply") -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}


def read_request(body: Mapping[str, Any], required: str, upstream: Upstream, may_fetch: bool) -> Request:
    """`required` is "messages" or "prompt"."""
    if required not in body:
        raise HttpError(400, f"{required} is required.", param=required)
    other = "prompt" if required == "messages" else "messages"
    fields = {name: value for name, value in body.items() if value is not None and name != other}
    for theirs, ours in LLAMACPP_SPELLINGS.items():
        if (value := fields.pop(theirs, -1)) != -1:
            fields[ours] = value
    _gather_constraints(fields)
    media_parts = check_content(fields, upstream, may_fetch)
    validate(fields)
    _unify(fields)
    request = Request(fields, media_parts=media_parts)
    _require_consistency(request)
    return request


def _gather_constraints(fields: dict[str, Any]) -> None:
    """The old spellings stay as well, for an engine that knows only those."""
    given = fields.get("structured_outputs", {})
    if isinstance(given, dict):
        old = {key: fields[name] for name, key in CONSTRAINT_SPELLINGS.items() if name in fields}
        fields["structured_outputs"] = {**old, **given}


def _unify(fields: dict[str, Any]) -> None:
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if "messages" in fields:
        fields["messages"] = list(map(_unify_message, fields["messages"]))
    else:
        fields.setdefault("max_tokens", DEFAULT_COMPLETION_TOKENS)
    stop = fields.pop("stop", [])
    if stops := list(filter(None, [stop] if isinstance(stop, str) else stop)):
        fields["stop"] = stops
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    if fields.get("response_format", {}).get("type") == "text":
        del fields["response_format"]
    _unify_constraints(fields)


def _unify_constraints(fields: dict[str, Any]) -> None:
    """JSON goes into `response_format`, and all else into `structured_outputs`."""
    asked = {key: value for key, value in fields.pop("structured_outputs").items() if value or value == {}}
    kinds = asked.keys() & {"json", "json_object", "choice", "regex", "grammar"}
    if len(kinds) + ("response_format" in fields) > 1:
        message = "Ask for only one of response_format, a JSON schema, a choice, a regex and a grammar."
        raise HttpError(400, message, param="response_format")
    if asked.pop("json_object", None):
        fields["response_format"] = {"type": "json_object"}
    elif "json" in asked:
        fields["response_format"] = schema_format(_as_object(asked.pop("json")))
    if asked:
        fields["structured_outputs"] = asked
    given = fields.get("response_format", {})
    if given.get("type") in ("json_object", "json_schema") and isinstance(given.get("schema"), dict):
        fields["response_format"] = schema_format(given["schema"])  # where llama.cpp's clients put it
    elif given.get("type") == "json_schema" and "json_schema" not in given:
        raise HttpError(400, "response_format needs json_schema.", param="response_format")


def _as_object(schema: str | dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(schema) if isinstance(schema, str) else schema)
    except (ValueError, TypeError, RecursionError):
        raise HttpError(400, "The JSON schema is not a JSON object.", param="structured_outputs") from None


def _unify_message(given: dict[str, Any]) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None or key == "content"}
    content, thought = message.get("content"), message.get("reasoning_content") or message.get("reasoning")
    if content is None and not thought and not message.get("tool_calls"):
        raise HttpError(400, "Each message needs content.", param="messages")
    if isinstance(content, list) and not all(part["type"] in part for part in content):
        raise HttpError(400, "Each part of content needs the key that its type names.", param="messages")
    if thought:  # Templates and engines read one name or the other.
        message |= {"reasoning": thought, "reasoning_content": thought, "content": content or ""}
    return {**message, "role": "system"} if message["role"] == "developer" else message


def _require_consistency(request: Request) -> None:
    fields = request.fields
    if fields.get("max_tokens") == 0 and (request.is_chat or not fields.get("echo")):
        raise HttpError(400, "max_tokens must be at least 1, except with echo.", param="max_tokens")
    if fields.get("top_logprobs") and "logprobs" not in fields:
        raise HttpError(400, "top_logprobs needs logprobs: true.", param="top_logprobs")
    if request.choices > limits.MOST_REPLIES:
        message = f"A request may ask for {limits.MOST_REPLIES} replies: its prompts times n."
        raise HttpError(400, message, param="prompt")
    names = [tool["function"]["name"] for tool in fields.get("tools", ())]
    if request.forces_tool and not (names and request.named_tool in (None, *names)):
        raise HttpError(400, "tool_choice needs its function to be among the tools.", param="tool_choice")
    if not request.is_chat and request.offers_tools:
        raise HttpError(400, "Only a chat takes tools.", param="tools")
