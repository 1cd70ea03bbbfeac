"""What every client API has: its routes, the form of its errors, and the framing of its streams."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from aiohttp import web
from pydantic_core import to_json

from launcher.backend.api import HttpError, Json
from launcher.units import KIB

SLOW_READER_TIMEOUT = 60
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ClientGone(Exception):
    pass


def sse_event(document: Json) -> bytes:
    """Encoded by pydantic, which is several times as fast as json."""
    return b"data: %b\n\n" % to_json(document, ensure_ascii=True)


def named_sse_event(document: Json) -> bytes:
    """Encoded by json, since it may repeat a client's text, in which pydantic refuses a lone surrogate."""
    return f"event: {document['type']}\ndata: {json.dumps(document)}\n\n".encode()


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[web.AbstractRouteDef]
    format_error: Callable[[HttpError], tuple[int, Json]]  # gives the status and the body
    frame: Callable[[Json], bytes] = sse_event  # encodes one document of a stream
    stream_type: str = "text/event-stream"

    def owns(self, path: str) -> bool:
        """Whether a path is one of its routes, or lies below one."""
        paths = (route.path for route in self.routes if isinstance(route, web.RouteDef))
        return any(path == own or path.startswith(f"{own}/") for own in paths)

    def error_response(self, error: HttpError) -> web.Response:
        status, document = self.format_error(error)
        return web.json_response(document, status=status, headers=ERROR_HEADERS.get(status))

    async def stream(
        self,
        request: web.Request,
        documents: AsyncGenerator[Json | bytes, None],
        on_error: Callable[[HttpError], Json] | None = None,
    ) -> web.StreamResponse:
        """Send each document framed, and bytes as they are.

        An error before the first document becomes the reply's status. A later one ends the stream, with the
        document of `on_error`, or else of `format_error`.
        """
        headers = {"Content-Type": self.stream_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        try:
            async with aclosing(documents):
                async for each in documents:
                    await _send(request, response, each if isinstance(each, bytes) else self.frame(each))
        except HttpError as error:
            if not response.prepared:
                raise
            last = on_error(error) if on_error else self.format_error(error)[1]
            await _send(request, response, self.frame(last))
        return response


async def _send(request: web.Request, response: web.StreamResponse, events: bytes) -> None:
    transport = request.transport
    try:
        if not response.prepared:
            await response.prepare(request)
        writing = response.write(events)
        is_behind = transport is not None and transport.get_write_buffer_size() + len(events) > 32 * KIB
        await (asyncio.wait_for(writing, SLOW_READER_TIMEOUT) if is_behind else writing)
    except (ConnectionError, asyncio.TimeoutError) as error:
        if transport:
            transport.abort()
        raise ClientGone from error
