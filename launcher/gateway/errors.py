"""A request's failure. Each dialect words it in its own way."""

import json
import re
from typing import Any

CLIENTS_FAULT = re.compile(r'"validation"|invalid_request|BadRequest|"code": 4\d\d|INPUT_LENGTH_ERROR')
TOO_LONG = re.compile(
    r"maximum context length|exceeds the available context|INPUT_LENGTH_ERROR"
    r"|too large to process|larger than the max context"
)
NOT_IMPLEMENTED = "not_implemented"


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    @classmethod
    def from_engine(cls, status: int, body: bytes) -> "HttpError":
        """Engines put the message at error.message, error, message or detail."""
        try:
            document = json.loads(body)
            error = document.get("error") or document
            details = error if isinstance(error, dict) else {"message": error}
        except (ValueError, AttributeError):
            details = {}
        message = str(details.get("message") or details.get("detail") or body.decode(errors="replace"))[:2000]
        code, param = (
            value if isinstance(value := details.get(key), str) else None for key in ("code", "param")
        )
        code = code or (NOT_IMPLEMENTED if status == 501 else None)
        status = 400 if status in (400, 413, 422, 501) else status if status in (404, 429, 500, 503) else 502
        is_too_long = status == 400 and TOO_LONG.search(message)
        return cls(status, message, "context_length_exceeded" if is_too_long else code, param)

    @classmethod
    def from_stream(cls, document: dict[str, Any]) -> "HttpError":
        """An error that came with a 200, as TGI's and lmdeploy's do when they are streamed."""
        body = json.dumps(document)
        return cls.from_engine(400 if CLIENTS_FAULT.search(body) else 500, body.encode())


def cut_short() -> HttpError:
    return HttpError(503, "The engine stopped in the middle of its reply.", "engine_failed")


def parse_reply(data: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError) as error:
        raise HttpError(502, "The engine's reply is not a JSON object.", "engine_failed") from error
