"""Makes a `Request` of OpenAI's fields: validates them, and gives each one spelling."""

import json
import re
from collections.abc import Mapping
from typing import Any

from launcher.backend.api import HttpError, Request
from launcher.gateway import limits
from launcher.gateway.checks.history import repair_history
from launcher.gateway.checks.known_fields import without_hints
from launcher.gateway.checks.media import check_content
from launcher.gateway.checks.schema import validate
from launcher.gateway.checks.seeds import RANDOM, engine_seed
from launcher.gateway.upstream import Upstream

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; each engine has another
LARGEST_BIAS = 100
TOKEN_ID = re.compile(r"[0-9]{1,10}")
# Other names that clients use: for OpenAI's fields, and for keys of `structured_outputs`.
FIELD_SPELLINGS = {
    "n_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
}
CONSTRAINT_SPELLINGS = {
    "guided_json": "json",
    "json_schema": "json",
    "guided_choice": "choice",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "grammar": "grammar",
}


def schema_format(schema: dict[str, Any], name: str = "reply") -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}


def read_request(
    body: Mapping[str, Any], required: str, upstream: Upstream, may_fetch: bool, request_id: str = ""
) -> Request:
    """Validate a client's fields. `required` is "messages" for a chat, and "prompt" for a completion."""
    if required not in body:
        raise HttpError(400, f"{required} is required.", param=required)
    other = "prompt" if required == "messages" else "messages"
    fields = {name: value for name, value in body.items() if value is not None and name != other}
    for theirs, ours in FIELD_SPELLINGS.items():
        value = fields.pop(theirs, -1)
        if value != -1:
            fields[ours] = value
    _gather_constraints(fields)
    if "messages" in fields:
        fields["messages"] = repair_history(fields, upstream, may_fetch)
    media_parts = check_content(fields, upstream, may_fetch)
    validate(fields)
    fields = without_hints(fields, upstream.api)
    _unify(fields)
    if "prompt" in fields:
        usual = upstream.rules.presets.defaults.get("max_tokens", DEFAULT_COMPLETION_TOKENS)
        fields.setdefault("max_tokens", usual)
    request = Request(fields, request_id, media_parts)
    _require_consistency(request)
    if upstream.vocabulary:
        _require_known_tokens(request, upstream.vocabulary)
    return request


def _gather_constraints(fields: dict[str, Any]) -> None:
    """Copy constraints into `structured_outputs`. The other spellings stay, for an engine that needs them."""
    given = fields.get("structured_outputs", {})
    if isinstance(given, dict):
        old = {key: fields[name] for name, key in CONSTRAINT_SPELLINGS.items() if name in fields}
        match fields.get("response_format"):  # as TGI and lmdeploy have it
            case {"type": "json" | "json_object", "value": schema}:
                fields["response_format"] = schema_format(schema)
            case {"type": "regex", "value": regex} | {"type": "regex_schema", "regex_schema": regex}:
                old["regex"] = regex
                del fields["response_format"]
        fields["structured_outputs"] = {**old, **given}


def _unify(fields: dict[str, Any]) -> None:
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if "messages" in fields:
        fields["messages"] = list(map(_unify_message, fields["messages"]))
    if (seed := fields.pop("seed", RANDOM)) != RANDOM:
        fields["seed"] = engine_seed(seed)
    if fields.get("top_k") == -1:
        fields["top_k"] = 0
    if "logit_bias" in fields:
        fields["logit_bias"] = _unify_biases(fields["logit_bias"])
    if fields.get("continue_final_message") is False:
        del fields["continue_final_message"]
    if fields.get("continue_final_message"):
        fields.setdefault("add_generation_prompt", False)
    elif fields.get("add_generation_prompt"):
        del fields["add_generation_prompt"]
    stop = fields.pop("stop", [])
    if stops := list(filter(None, [stop] if isinstance(stop, str) else stop)):
        fields["stop"] = stops
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    if fields.get("response_format", {}).get("type") == "text":
        del fields["response_format"]
    _unify_constraints(fields)


def _unify_biases(given: dict[str, Any] | list[list[Any]]) -> dict[str, float]:
    """Clients of llama.cpp also send pairs, and false to forbid a token."""
    biases = {}
    for entry in given.items() if isinstance(given, dict) else given:
        match entry:
            case [str() | int() as token, bool() | int() | float() as bias] if TOKEN_ID.fullmatch(str(token)):
                biases[str(token)] = (
                    -LARGEST_BIAS if bias is False else max(-LARGEST_BIAS, min(bias, LARGEST_BIAS))
                )
            case _:
                raise HttpError(400, "logit_bias must map token ids to numbers.", param="logit_bias")
    return biases


def _require_known_tokens(request: Request, vocabulary: int) -> None:
    """Engines answer an unknown id with a 500, or pass over it."""
    fields = request.fields
    ids = {name: fields.get(name, ()) for name in ("logit_bias", "stop_token_ids")}
    if not request.is_chat:
        ids["prompt"] = [max(prompt) for prompt in request.prompts if not isinstance(prompt, str)]
    for name, given in ids.items():
        if max(map(int, given), default=0) >= vocabulary:
            raise HttpError(400, f"{name} must hold token ids below {vocabulary}.", param=name)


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
    content = message.get("content")
    thought = message.get("reasoning_content") or message.get("reasoning")
    if content is None and not thought:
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
    if request.is_chat and fields.get("logprobs", True) is not True:
        raise HttpError(
            400, "In a chat logprobs is true or false, and top_logprobs a number.", param="logprobs"
        )
    if fields.get("continue_final_message") and fields["add_generation_prompt"]:
        message = "continue_final_message and add_generation_prompt cannot both be true."
        raise HttpError(400, message, param="continue_final_message")
    if request.choices > limits.MOST_REPLIES:
        message = f"A request may ask for {limits.MOST_REPLIES} replies: its prompts times n."
        raise HttpError(400, message, param="prompt")
    names = [tool["function"]["name"] for tool in fields.get("tools", ())]
    if request.forces_tool and not (names and request.named_tool in (None, *names)):
        raise HttpError(400, "tool_choice needs its function to be among the tools.", param="tool_choice")
    if not request.is_chat and request.offers_tools:
        raise HttpError(400, "Only a chat takes tools.", param="tools")
