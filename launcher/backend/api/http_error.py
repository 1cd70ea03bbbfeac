"""A request's failure, which each dialect formats in its own way."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_core import from_json

from launcher.models.templates.prompt import TemplateRefusal

CLIENTS_FAULT = re.compile(r'"validation"|invalid_request|BadRequest|"code": 4\d\d|INPUT_LENGTH_ERROR')
TOO_LONG = re.compile(
    r"maximum context length|exceeds the available context|INPUT_LENGTH_ERROR"
    r"|too large to process|larger than the max context|`inputs` must have less than"
)
CONTEXT_FULL = "context_length_exceeded"
NOT_IMPLEMENTED = "not_implemented"
# From an engine's status to the client's. Any other becomes 502.
STATUSES = {400: 400, 413: 400, 422: 400, 501: 400, 404: 404, 429: 429, 500: 500, 503: 503}


class HttpError(Exception):
    """Ends a request with this status, or a stream with an error event. `param` names the field at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param

    @classmethod
    def from_engine(cls, status: int, body: bytes) -> "HttpError":
        """Read an engine's error. Engines put the message at error.message, error, message or detail."""
        try:
            document = json.loads(body)
            error = document.get("error") or document
            details = error if isinstance(error, dict) else {"message": error}
        except (ValueError, AttributeError):
            details = {}
        message = str(details.get("message") or details.get("detail") or body.decode(errors="replace"))[:2000]
        texts = {key: value for key, value in details.items() if isinstance(value, str)}
        code = texts.get("code")
        if status == 501:
            code = code or NOT_IMPLEMENTED
        status = STATUSES.get(status, 502)
        if status == 400 and TOO_LONG.search(message):
            code = CONTEXT_FULL
        return cls(status, message, code, texts.get("param"))

    @classmethod
    def from_stream(cls, document: dict[str, Any]) -> "HttpError":
        """Read an error that came with the status 200, as it does in a stream."""
        body = json.dumps(document)
        return cls.from_engine(400 if CLIENTS_FAULT.search(body) else 500, body.encode())


def too_long(reason: str, param: str | None = None) -> HttpError:
    """A refusal that makes an agent compact its history. Some match its first words, and some its code."""
    return HttpError(400, f"prompt is too long: {reason}", CONTEXT_FULL, param)


def context_full(tokens: int, context: int, is_estimate: bool = False) -> HttpError:
    """Claude Code reads the numbers of the first sentence, and LiteLLM matches OpenAI's words after it."""
    needed = max(tokens, context + 1)  # The reply needs a token too.
    amount = f"about {needed}" if is_estimate else needed
    return too_long(
        f"{amount} tokens > {context} maximum. This model's maximum context length is {context} tokens: "
        "reduce the length of the messages, or start the server with a larger --context."
    )


@contextmanager
def refusing_messages() -> Iterator[None]:
    """Turn a chat template's refusal into the client's error."""
    try:
        yield
    except TemplateRefusal as refusal:
        message = f"The model's chat template refused the messages: {refusal}"
        raise HttpError(400, message, param="messages") from None


def cut_short() -> HttpError:
    return HttpError(503, "The engine stopped in the middle of its reply.", "engine_failed")


def parse_reply(data: bytes) -> dict[str, Any]:
    try:
        return dict(from_json(data))
    except (ValueError, TypeError) as error:
        raise HttpError(502, "The engine's reply is not a JSON object.", "engine_failed") from error
