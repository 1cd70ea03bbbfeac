"""Logs refused requests, so that the server's owner can see why a client does not work."""

import asyncio
from collections import Counter
from http import HTTPStatus

from aiohttp import web

from launcher.backend.api import HttpError
from launcher.backend.api.http_error import CONTEXT_FULL
from launcher.credentials import redact
from launcher.gateway.caller import current_caller
from launcher.gateway.http.access import OPEN_ROUTES
from launcher.gateway.http.keyring import Keyring
from launcher.report import Reporter

WINDOW_SECONDS = 60
LINES_FOR_EACH_STATUS = 10  # in a window. So a flood of one status does not hide the others.
LONGEST_PATH = 100
LONGEST_CAUSE = 400
# The errors whose messages hold at most names and numbers. Any other may quote a prompt.
SAFE_CODES = frozenset(
    """forbidden invalid_api_key model_not_found model_required wrong_task not_ready overloaded
    request_too_large unsupported_parameter no_route""".split()
)
TOO_LONG = "The prompt is longer than the context. Send less, or start the server with a larger --context."


class RefusalLog:
    def __init__(self, reporter: Reporter, keyring: Keyring) -> None:
        self._reporter = reporter
        self._keyring = keyring
        self._counts: Counter[int] = Counter()  # by status, in this window

    def note(self, request: web.Request, status: int, error: HttpError) -> None:
        """Log one line, unless the request failed in the server, or too many lines have been logged."""
        is_refusal = status < 500 or error.code in SAFE_CODES
        is_probe = request.path in OPEN_ROUTES and status != HTTPStatus.FORBIDDEN
        if not is_refusal or is_probe:
            return
        if not self._counts:
            asyncio.get_running_loop().call_later(WINDOW_SECONDS, self._end_window)
        self._counts[status] += 1
        if self._counts[status] > LINES_FOR_EACH_STATUS:
            return
        path = self._printable(request.path, LONGEST_PATH)
        cause = self._printable(_cause(error), LONGEST_CAUSE)
        key_name = current_caller().key_name
        client = (
            f"{request.remote} [{key_name}]" if key_name and len(self._keyring.names) > 1 else request.remote
        )
        self._reporter.fact("Refused", f"{status} {request.method} {path} from {client}: {cause}")

    def _end_window(self) -> None:
        for status, count in self._counts.items():
            if count > LINES_FOR_EACH_STATUS:
                more = count - LINES_FOR_EACH_STATUS
                self._reporter.fact("Refused", f"{status}: {more} more requests in {WINDOW_SECONDS} s")
        self._counts.clear()

    def _printable(self, text: str, longest: int) -> str:
        """One line of ASCII without secrets, whatever a client has put into the text."""
        for key in self._keyring.keys:
            text = text.replace(key.secret, "KEY")
        return redact(text[:longest]).encode("unicode_escape").decode()[:longest]


def _cause(error: HttpError) -> str:
    if error.code in SAFE_CODES:
        return error.message
    if error.code == CONTEXT_FULL:
        return TOO_LONG
    if error.status == HTTPStatus.REQUEST_TIMEOUT:
        return "The body did not arrive in time."
    what = f"The field {error.param}" if error.param else "The request"
    code = f" ({error.code})" if error.code else ""
    return f"{what} is not valid{code}. The client got the details, which may quote its prompt."
