"""Reads a request's body, which the gateway has validated. What cannot be honoured is an error."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

Json = dict[str, Any]

DISCONNECT_POLL = 0.1  # seconds between two calls of `Body.require_client`
# The gateway has put these into other fields too.
IGNORED_FIELDS = {"reasoning_effort", "guided_json", "guided_choice", "guided_regex", "guided_grammar"}
IGNORED_FIELDS |= {"json_schema", "grammar", "model"}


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
    """All but `sampling` are a request's fields of the same names."""

    sampling: Sampling
    max_tokens: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    stream: bool = False
    stream_options: Json = field(default_factory=dict)
    response_format: Json = field(default_factory=dict)
    structured_outputs: Json = field(default_factory=dict)
    cache_salt: str = ""


class Body:
    """A request's JSON. Each field is removed as it is read, so that unread ones can be refused."""

    def __init__(self, given: Json, require_client: Callable[[], None]) -> None:
        self.unread = {name: value for name, value in given.items() if name not in IGNORED_FIELDS}
        self.require_client = require_client  # raises ConnectionError once the client has gone

    def take(self, name: str, default: Any = None) -> Any:
        return self.unread.pop(name, default)

    def take_fields_of(self, record: Any) -> Json:
        """The request's values for the fields of `Sampling` or `Parameters`."""
        names = {each.name for each in fields(record)} - {"sampling"}
        return {name: self.take(name) for name in names & self.unread.keys()}

    def refuse_unread_fields(self) -> None:
        for name in self.unread:
            raise ApiError(f"This engine does not support {name}.", name, "unsupported_parameter")


def read_sampling(body: Body, vocabulary: int, is_chat: bool) -> Sampling:
    sampling = Sampling(**body.take_fields_of(Sampling))
    biases = {int(token): float(bias) for token, bias in sampling.logit_bias.items()}
    require_known(list(biases), vocabulary, "logit_bias")
    if is_chat:
        alternatives = body.take("top_logprobs", 0)
        sampling = replace(sampling, logprobs=alternatives if sampling.logprobs else None)
    return replace(sampling, logit_bias=biases)


def require_known(tokens: list[int], vocabulary: int, name: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise ApiError(f"{name} must hold token ids below {vocabulary}.", name)
