"""Refuses the features that an engine lacks, and fits a request to the model's chat template."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from launcher.backend.api import Api, HttpError, Request
from launcher.gateway.checks.normalize import CONSTRAINT_SPELLINGS
from launcher.gateway.checks.suffix import filling_the_gap
from launcher.gateway.upstream import Upstream
from launcher.models.templates.reasoning import EFFORT, UNKNOWN_REASONING, USUAL_EFFORTS

# Values that change nothing, besides empty ones. They are dropped and not refused.
NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "tool_choice": ("none", "auto"),
    "repetition_penalty": (1,),
    "add_special_tokens": (True,),
}
ZERO_ASKS = ("logprobs", "prompt_logprobs", "add_special_tokens")


def adapt(request: Request, upstream: Upstream, apis: Mapping[str, Api]) -> Request:
    """The request without neutral fields that the engine lacks, and with the model's defaults."""
    if request.fields.get("suffix") and not upstream.api.is_known_to_have("suffix"):
        request = filling_the_gap(request, upstream)
    request = _with_presets(request, upstream)
    missing = upstream.api.missing
    fields = {name: value for name, value in request.fields.items() if name not in missing}
    for feature, param in _features(request):
        if feature == "tools" and feature in missing:
            raise _without_tools(upstream)
        if feature in missing:
            raise unsupported(feature, upstream, _engines_with(feature, apis), param)
    upstream.api.check(request)
    for name in upstream.api.sampling & upstream.rules.sampling.keys():
        fields.setdefault(name, upstream.rules.sampling[name])
    effort = fields.pop(EFFORT, None)
    if effort and request.is_chat:
        fields |= _thinking_fields(effort, fields, upstream, apis)
    if request.is_chat and upstream.chat_stops:
        fields["stop"] = [*fields.get("stop", ()), *upstream.chat_stops]
    return replace(request, fields=fields)


def _with_presets(request: Request, upstream: Upstream) -> Request:
    """Add the system prompt, messages and defaults of the model's store and settings."""
    presets = upstream.rules.presets
    # The rules hold the sampling already. A store's defaults give way to the engine, and the user's do not.
    left_out = {*upstream.rules.sampling, *upstream.api.missing} - presets.from_settings
    fields: dict[str, Any] = {name: value for name, value in presets.defaults.items() if name not in left_out}
    fields |= request.fields
    if request.is_chat and (presets.system or presets.messages):
        first, *later = fields["messages"]
        opening = list(map(dict, presets.messages))
        if first["role"] == "system":
            fields["messages"] = [first, *opening, *later]
        else:
            system = [{"role": "system", "content": presets.system}] if presets.system else []
            fields["messages"] = [*system, *opening, first, *later]
    return replace(request, fields=fields)


def unsupported(feature: str, upstream: Upstream, able: list[str], param: str | None = None) -> HttpError:
    others = f" These engines do, with --backend: {', '.join(sorted(able))}." if able else ""
    return HttpError(
        400, f"{upstream.backend} does not support {feature}.{others}", "unsupported_parameter", param
    )


def _without_tools(upstream: Upstream) -> HttpError:
    message = f"{upstream.backend} has no parser for this model's tool calls. Try another --backend."
    if not upstream.shows_tools:
        message = (
            "This model's chat template has no place for tools. Give it one that has, with --chat-template."
        )
    return HttpError(400, message, "unsupported_parameter", "tools")


def _engines_with(feature: str, apis: Mapping[str, Api]) -> list[str]:
    return [name for name, api in apis.items() if api.is_known_to_have(feature)]


def _features(request: Request) -> Iterator[tuple[str, str]]:
    """What the request asks for, as `Api.missing` names it, and the field that asks."""
    for name, value in request.fields.items():
        if name == "add_generation_prompt":  # Only false is left.
            yield "continue_final_message", name
        if name == "tools" and not request.offers_tools:
            continue
        if (value or name in ZERO_ASKS) and value not in NEUTRAL.get(name, ()):
            yield name, name
    for key in request.fields.get("structured_outputs", ()):
        yield f"guided_{key if key in CONSTRAINT_SPELLINGS.values() else 'options'}", "structured_outputs"
    if request.fields.get("response_format", {}).get("type") == "structural_tag":
        yield "guided_options", "response_format"
    if request.is_constrained and not request.is_chat:
        yield "constrained_completions", "response_format"
    if not request.is_chat and not all(isinstance(prompt, str) for prompt in request.prompts):
        yield "token_prompts", "prompt"


def _thinking_fields(
    effort: str, fields: Mapping[str, Any], upstream: Upstream, apis: Mapping[str, Api]
) -> dict[str, Any]:
    """Translate `reasoning_effort` into the variables that the model's template reads."""
    reasoning = upstream.reasoning or UNKNOWN_REASONING
    thinks = effort != "none"
    if reasoning.is_compulsory and not thinks:
        raise HttpError(400, "This model always thinks: its chat template has no switch.", param=EFFORT)
    level = {EFFORT: reasoning.efforts[effort]} if effort in reasoning.efforts else {}
    variables = {**dict.fromkeys(reasoning.switches, thinks), **level}
    own = level if level.get(EFFORT) in USUAL_EFFORTS else {}  # Some engines read only this, for gpt-oss.
    if variables and "chat_template_kwargs" not in upstream.api.missing:
        return {**own, "chat_template_kwargs": {**variables, **fields.get("chat_template_kwargs", {})}}
    if variables and thinks == reasoning.is_off_by_default:
        able = _engines_with("chat_template_kwargs", apis)
        raise unsupported("turning thinking on or off", upstream, able, EFFORT)
    return {}
