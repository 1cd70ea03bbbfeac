"""Checks a request's body. What cannot be honoured is an error, never ignored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MOST_CHOICES = 16
MOST_TOP_LOGPROBS = 20
MOST_STOPS = 16
DEFAULT_COMPLETION_TOKENS = 16

# Bookkeeping that has no bearing on the reply.
IGNORED_FIELDS = ("model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key")
# Fields that we do not support, with the values at which they change nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "store": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}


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


class Body:
    """Removes each field as it is read, so that unread ones can be refused."""

    def __init__(self, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise ApiError("The body must be a JSON object.")
        self._fields = {
            key: value for key, value in fields.items() if value is not None and key not in IGNORED_FIELDS
        }

    def take(self, name: str, kind: Any, described: str, default: Any = None) -> Any:
        if name not in self._fields:
            return default
        value = self._fields.pop(name)
        if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
            raise ApiError(f"{name} must be {described}.", name)
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.take(name, bool, "true or false", default))

    def number(
        self, name: str, lowest: float, highest: float, default: Any = None, kind: Any = (int, float)
    ) -> Any:
        described = f"{'an integer' if kind is int else 'a number'} from {lowest} to {highest}"
        value = self.take(name, kind, described)
        if value is not None and not lowest <= value <= highest:
            raise ApiError(f"{name} must be {described}.", name)
        return default if value is None else value

    def refuse_unread_fields(self) -> None:
        for name, value in self._fields.items():
            if value not in NEUTRAL.get(name, ()):
                raise ApiError(f"This engine does not support {name}.", name, "unsupported_parameter")


def read_parameters(body: Body, defaults: Sampling, vocabulary: int, is_chat: bool) -> Parameters:
    if is_chat:
        wanted, top = body.flag("logprobs"), body.number("top_logprobs", 0, MOST_TOP_LOGPROBS, 0, int)
        if top and not wanted:
            raise ApiError("top_logprobs needs logprobs: true.", "top_logprobs")
        logprobs = top if wanted else None
    else:
        logprobs = body.number("logprobs", 0, MOST_TOP_LOGPROBS, kind=int)
    sampling = Sampling(
        temperature=body.number("temperature", 0, 100, defaults.temperature),
        top_p=body.number("top_p", 0, 1, defaults.top_p),
        top_k=max(0, body.number("top_k", -1, 2**31, defaults.top_k, int)),
        min_p=body.number("min_p", 0, 1, defaults.min_p),
        seed=body.number("seed", -(2**63), 2**64 - 1, kind=int),
        repetition_penalty=body.number("repetition_penalty", 0.01, 100, defaults.repetition_penalty),
        frequency_penalty=body.number("frequency_penalty", -2, 2, 0),
        presence_penalty=body.number("presence_penalty", -2, 2, 0),
        logit_bias=_logit_bias(body, vocabulary),
        logprobs=logprobs,
    )
    max_tokens = body.number("max_tokens", 1, 2**31, None if is_chat else DEFAULT_COMPLETION_TOKENS, int)
    return Parameters(
        sampling,
        max_tokens=body.number("max_completion_tokens", 1, 2**31, max_tokens, int),
        choices=body.number("n", 1, MOST_CHOICES, 1, int),
        stop=_stop(body),
        ignore_eos=body.flag("ignore_eos"),
        stream=body.flag("stream"),
        stream_usage=bool(body.take("stream_options", dict, "an object", {}).get("include_usage")),
    )


def _stop(body: Body) -> tuple[str, ...]:
    described = f"a string, or a list of at most {MOST_STOPS} strings"
    stop = body.take("stop", (str, list), described, [])
    stops = [stop] if isinstance(stop, str) else stop
    if len(stops) > MOST_STOPS or not all(isinstance(text, str) for text in stops):
        raise ApiError(f"stop must be {described}.", "stop")
    return tuple(filter(None, stops))


def _logit_bias(body: Body, vocabulary: int) -> dict[int, float]:
    described = f"an object that maps token ids below {vocabulary} to numbers from -100 to 100"
    try:
        biases = {int(key): float(bias) for key, bias in body.take("logit_bias", dict, described, {}).items()}
        if all(0 <= token < vocabulary and abs(bias) <= 100 for token, bias in biases.items()):
            return biases
    except (TypeError, ValueError, OverflowError):
        pass
    raise ApiError(f"logit_bias must be {described}.", "logit_bias")
