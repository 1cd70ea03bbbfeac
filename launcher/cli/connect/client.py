"""Sends requests to one model of a running server."""

import json
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from typing import Any

from launcher.causes import ExitCode
from launcher.credentials import redact
from launcher.errors import StokerError
from launcher.units import MIB

CHAT = "/v1/chat/completions"
LONGEST_EVENT = 16 * MIB
FIXES = {401: "Set STOKER_API_KEY, or give --api-key-file.", 404: "Check the address, and the model's name."}


class Refusal(StokerError):
    """A reply with an error status. `code` and `param` are the fields of OpenAI's errors."""

    def __init__(self, status: int, body: str) -> None:
        try:
            error = dict(json.loads(body)["error"])
        except (ValueError, TypeError, KeyError):
            error = {}
        self.status = status
        self.reason = str(error.get("message") or body)[:500]
        self.code = error.get("code")
        self.param = error.get("param")
        super().__init__("request-refused", f"The server answered {status}: {self.reason}", FIXES.get(status))


@dataclass(frozen=True)
class Client:
    url: str  # without a path
    key: str | None = field(repr=False)
    timeout: float  # seconds without a byte
    model: str | None = None  # None leaves the choice to the server
    context: int | None = None  # None, here and below: it is not known
    takes_images: bool | None = None

    def models(self) -> list[dict[str, Any]]:
        with self._open("/v1/models") as response:
            return [{**entry, "id": str(entry["id"])} for entry in json.load(response)["data"]]

    def stream_chat(self, **fields: Any) -> Generator[dict[str, Any], None, None]:
        """Yield the choice of each chunk of a streamed chat completion."""
        with self._open(CHAT, {"model": self.model, **fields, "stream": True}) as response:
            while line := response.readline(LONGEST_EVENT):
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    message = event["error"]["message"]
                    raise StokerError("engine-failed", message, "Try again.", ExitCode.ENGINE_FAILED)
                yield from event["choices"]

    @contextmanager
    def _open(self, route: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        # No proxy: the server is usually on this machine.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            request = urllib.request.Request(self.url + route, headers={"Content-Type": "application/json"})
            if body is not None:
                request.data = json.dumps(body).encode()
            if self.key:
                in_utf8 = self.key.encode().decode("latin-1")  # urllib writes a header as Latin-1.
                request.add_unredirected_header("Authorization", f"Bearer {in_utf8}")
            try:
                response = opener.open(request, timeout=self.timeout)
            except urllib.error.HTTPError as error:
                with error:
                    raise Refusal(error.code, error.read().decode(errors="replace")) from None
            with response:
                yield response
        except TimeoutError as error:
            message = f"{self.url} sent nothing for {self.timeout:g} s."
            raise StokerError("stalled", message, "Give a longer --stall-timeout.") from error
        except (HTTPException, OSError, ValueError, KeyError, TypeError) as error:
            reason = error.reason if isinstance(error, urllib.error.URLError) else error
            raise StokerError("server-not-found", redact(f"Cannot talk to {self.url}: {reason}.")) from error
