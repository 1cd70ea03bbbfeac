"""Reads a request's body, which the gateway has validated. What cannot be honoured is an error."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

# Bookkeeping that has no bearing on the reply.
IGNORED_FIELDS = frozenset(
    """model user metadata service_tier safety_identifier prompt_cache_key prompt_cache_retention store
    """.split()
)
# The gateway has put these into other fields too.
IGNORED_FIELDS |= {"reasoning_effort", "guided_json", "guided_choice", "guided_regex", "guided_grammar"}
IGNORED_FIELDS |= {"json_schema", "grammar"}
# Fields that we do not support, with the values at which they change nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {"modalities": (["text"],)}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report; None reports nothing


@dataclass(frozen=True)
class Parameters:
    sampling: Sampling
    max_tokens: int | None
    choices: int
    stop: tuple[str, ...]
    ignore_eos: bool
    stream: bool
    stream_usage: bool
    response_format: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]


class Body:
    """Removes each field as it is read, so that unread ones can be refused."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._fields = {name: value for name, value in given.items() if name not in IGNORED_FIELDS}

    def take(self, name: str, default: Any = None) -> Any:
        return self._fields.pop(name, default)

    def refuse_unread_fields(self) -> None:
        for name, value in self._fields.items():
            if value not in NEUTRAL.get(name, ()):
                raise ApiError(f"This engine does not support {name}.", name, "unsupported_parameter")


def read_parameters(body: Body, defaults: Sampling, vocabulary: int, is_chat: bool) -> Parameters:
    asked = {each.name: body.take(each.name, getattr(defaults, each.name)) for each in fields(Sampling)}
    sampling = Sampling(**asked)
    try:
        biases = {int(token): float(bias) for token, bias in sampling.logit_bias.items()}
    except (ValueError, AttributeError):
        raise ApiError("logit_bias must map token ids to numbers.", "logit_bias") from None
    require_known(list(biases), vocabulary, "logit_bias")
    sampling = replace(sampling, top_k=max(0, sampling.top_k), logit_bias=biases)
    if is_chat:
        alternatives = body.take("top_logprobs", 0)
        sampling = replace(sampling, logprobs=alternatives if sampling.logprobs else None)
    return Parameters(
        sampling,
        max_tokens=body.take("max_tokens"),
        choices=body.take("n", 1),
        stop=tuple(body.take("stop", ())),
        ignore_eos=body.take("ignore_eos", False),
        stream=body.take("stream", False),
        stream_usage=bool(body.take("stream_options", {}).get("include_usage")),
        response_format=body.take("response_format", {}),
        structured_outputs=body.take("structured_outputs", {}),
    )


def require_known(tokens: list[int], vocabulary: int, name: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise ApiError(f"{name} must hold token ids below {vocabulary}.", name)
