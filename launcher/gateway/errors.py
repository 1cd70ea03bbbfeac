"""An error reply, in the shape of whichever API was called."""

import json
import re
from typing import Any

from aiohttp import web

TGI_ROUTES = ("/", "/generate", "/generate_stream", "/info")
TGI_ERRORS = {
    400: (422, "validation"),
    429: (429, "overloaded"),
    502: (424, "generation"),
    500: (424, "generation"),
}
OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
CLIENTS_FAULT = re.compile(r'"validation"|invalid_request|BadRequest|"code": 4\d\d|INPUT_LENGTH_ERROR')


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
        status = 400 if status in (400, 413, 422, 501) else status if status in (404, 429, 500, 503) else 502
        return cls(status, message, code, param)

    @classmethod
    def from_stream(cls, document: dict[str, Any]) -> "HttpError":
        """An error that came with a 200, as TGI's and lmdeploy's do when they are streamed."""
        body = json.dumps(document)
        return cls.from_engine(400 if CLIENTS_FAULT.search(body) else 500, body.encode())

    def document(self, path: str) -> dict[str, Any]:
        if path in TGI_ROUTES:
            _, kind = TGI_ERRORS.get(self.status, (self.status, self.code or "error"))
            return {"error": self.message, "error_type": kind}
        kind = OPENAI_TYPES.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": error} if path == "/v1/messages" else {"error": error}

    def response(self, path: str) -> web.Response:
        status = TGI_ERRORS.get(self.status, (self.status,))[0] if path in TGI_ROUTES else self.status
        headers = HEADERS.get(status)
        return web.json_response(self.document(path), status=status, headers=headers)
