"""Validates an OpenAI request, and rewrites its fields for the engine."""

from collections.abc import Callable, Mapping
from typing import Any

from launcher.backend import Api
from launcher.gateway.errors import HttpError
from launcher.gateway.upstream import Upstream

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; each engine has another
ROLES = ("system", "developer", "user", "assistant", "tool")
# Values that change nothing. For an engine that lacks the field, they are dropped and not refused.
NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "echo": (False,),
    "top_k": (0, -1),
}


def _between(
    lowest: float, highest: float, kinds: tuple[type, ...] = (int, float)
) -> tuple[Callable[[Any], bool], str]:
    described = f"{'an integer' if kinds == (int,) else 'a number'} from {lowest} to {highest}"
    return lambda value: type(value) in kinds and lowest <= value <= highest, described


def _is_text(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _is_token_list(value: Any) -> bool:
    ids = value if isinstance(value, list) else []
    return bool(ids) and all(type(item) is int and 0 <= item < 2**31 for item in ids)


def _is_prompt(value: Any) -> bool:
    several = value if isinstance(value, list) and value and not _is_token_list(value) else [value]
    return all(isinstance(prompt, str) or _is_token_list(prompt) for prompt in several)


def _is_named_function(value: Any) -> bool:
    function = value.get("function") if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        return False
    content, calls = message.get("content"), message.get("tool_calls")
    if calls is not None and not (isinstance(calls, list) and all(map(_is_named_function, calls))):
        return False
    if isinstance(content, list):
        return all(
            isinstance(part, dict) and isinstance(part.get("type"), str) and part["type"] in part
            for part in content
        )
    return isinstance(content, str) or (content is None and bool(calls))


# Engines answer some of these mistakes with a 500, so they are caught here, alike for all.
RULES: Mapping[str, tuple[Callable[[Any], bool], str]] = {
    "messages": (
        lambda value: isinstance(value, list) and bool(value) and all(map(_is_message, value)),
        f"a list of messages, each with content and a role ({', '.join(ROLES)})",
    ),
    "prompt": (_is_prompt, "text, a list of token ids, or a list of either"),
    "stop": (_is_text, "a string or a list of strings"),
    "stream": (lambda value: isinstance(value, bool), "true or false"),
    "stream_options": (lambda value: isinstance(value, dict), "an object"),
    "response_format": (lambda value: isinstance(value, dict), "an object"),
    "tools": (
        lambda value: isinstance(value, list) and all(map(_is_named_function, value)),
        "a list of functions",
    ),
    "tool_choice": (
        lambda value: value in ("none", "auto", "required") or _is_named_function(value),
        "none, auto, required or a function",
    ),
    "max_tokens": _between(1, 2**31 - 1, (int,)),
    "max_completion_tokens": _between(1, 2**31 - 1, (int,)),
    "n": _between(1, 128, (int,)),
    "temperature": _between(0, 100),
    "top_p": _between(0, 1),
}


def adapt(
    route: str, body: dict[str, Any], upstream: Upstream, apis: Mapping[str, Api], may_fetch: bool
) -> dict[str, Any]:
    """Fields that we do not know pass through."""
    api = upstream.api
    if route not in (CHAT, COMPLETIONS):
        if route not in api.extra_routes:
            raise _unsupported(
                route, upstream, [name for name, other in apis.items() if route in other.extra_routes], None
            )
        _check_media(body, may_fetch)
        return {**body, "model": upstream.model_name}

    _check(body, "messages" if route == CHAT else "prompt")
    _check_media(body.get("messages"), may_fetch)
    for field in api.lacks & body.keys():
        # `logprobs: 0` asks for something, and `logprobs: false` does not.
        if body[field] not in NEUTRAL.get(field, ()) or (field == "logprobs" and body[field] is not False):
            raise _unsupported(
                field, upstream, [name for name, other in apis.items() if field not in other.lacks], field
            )
    if route == COMPLETIONS and not api.reads_token_ids and not _is_text(body["prompt"]):
        able = [name for name, other in apis.items() if other.reads_token_ids]
        raise _unsupported("a prompt of token ids", upstream, able, "prompt")
    if body.get("tools") and body.get("tool_choice") != "none" and not upstream.shows_tools:
        raise HttpError(400, "This model's chat template has no place for tools.", param="tools")
    if route == COMPLETIONS and "max_completion_tokens" not in body:
        body = {"max_tokens": DEFAULT_COMPLETION_TOKENS, **body}
    left_out = api.lacks | {
        field for field, value in api.rejected_defaults.items() if body.get(field) == value
    }
    adapted = {api.renamed.get(field, field): value for field, value in body.items() if field not in left_out}
    if route == CHAT:
        adapted["messages"] = [
            {key: value for key, value in message.items() if value is not None or key == "content"}
            for message in body["messages"]
        ]
    stop = adapted.pop("stop", [])
    stops = [stop] if isinstance(stop, str) else list(stop)
    stops += upstream.chat_stops if route == CHAT else ()
    if stops:
        adapted["stop"] = stops
    if body.get("stream") and api.streams_usage:
        adapted["stream_options"] = {**body.get("stream_options", {}), "include_usage": True}
    return {**adapted, "model": upstream.model_name}


def _check(body: dict[str, Any], required: str) -> None:
    if required not in body:
        raise HttpError(400, f"{required} is required.", param=required)
    for field, (is_valid, described) in RULES.items():
        if field in body and not is_valid(body[field]):
            raise HttpError(400, f"{field} must be {described}.", param=field)


def _check_media(node: Any, may_fetch: bool) -> None:
    """Most engines fetch whatever URL a client names, from inside the operator's network."""
    if may_fetch or not isinstance(node, dict | list):
        return
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if key in ("image_url", "audio_url", "video_url", "source") and "type" in node:
            url = value.get("url") if isinstance(value, dict) else value
            if isinstance(url, str) and not url.startswith("data:"):
                message = "Send media as a data: URL. The operator has not set --allow-image-urls."
                raise HttpError(400, message, param="messages")
        elif key != "tools":
            _check_media(value, may_fetch)


def _unsupported(feature: str, upstream: Upstream, able: list[str], param: str | None) -> HttpError:
    others = f" These engines do, with --backend: {', '.join(able)}." if able else ""
    return HttpError(
        400, f"{upstream.backend} does not support {feature}.{others}", "unsupported_parameter", param
    )
