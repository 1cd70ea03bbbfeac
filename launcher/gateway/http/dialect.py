"""What every client API has: its routes, the form of its errors, and the framing of its streams."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from aiohttp import web
from pydantic_core import to_json

from launcher.backend.api import HttpError, Json
from launcher.units import KIB

SLOW_READER_TIMEOUT = 60
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
SSE_COMMENT = b": waiting for the model\n\n"
STREAM = web.RequestKey("stream", web.StreamResponse)


class ClientGone(Exception):
    pass


def sse_event(document: Json) -> bytes:
    """Encoded by pydantic, which is several times as fast as json."""
    return b"data: %b\n\n" % to_json(document, ensure_ascii=True)


def named_sse_event(document: Json) -> bytes:
    """Encoded by json, since it may repeat a client's text, in which pydantic refuses a lone surrogate."""
    return f"event: {document['type']}\ndata: {json.dumps(document)}\n\n".encode()


def comment_if_streaming(path: str, body: Json) -> bytes | None:
    return SSE_COMMENT if body.get("stream") is True else None


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[web.AbstractRouteDef]
    format_error: Callable[[HttpError], tuple[int, Json]]  # gives the status and the body
    frame: Callable[[Json], bytes] = sse_event  # encodes one document of a stream
    stream_type: str = "text/event-stream"
    # For a request's path and body: bytes that keep its stream alive, or None if it does not stream.
    heartbeat: Callable[[str, Json], bytes | None] = comment_if_streaming
    stream_error: Callable[[HttpError], Json] | None = None  # if a stream's is not `format_error`'s body

    def owns(self, path: str) -> bool:
        """Whether a path is one of its routes, or lies below one."""
        paths = (route.path for route in self.routes if isinstance(route, web.RouteDef))
        return any(path == own or path.startswith(f"{own}/") for own in paths)

    async def error_response(self, request: web.Request, error: HttpError) -> web.StreamResponse:
        """The error as the reply's status; or as the last document, if the stream has begun."""
        status, document = self.format_error(error)
        if STREAM not in request:
            return web.json_response(document, status=status, headers=ERROR_HEADERS.get(status))
        with suppress(ClientGone):
            await self.send(request, self.frame(self.stream_error(error) if self.stream_error else document))
        return request[STREAM]

    async def stream(
        self,
        request: web.Request,
        documents: AsyncGenerator[Json | bytes, None],
        on_error: Callable[[HttpError], Json] | None = None,
    ) -> web.StreamResponse:
        """Send each document framed, and bytes as they are.

        An error is raised, for `error_response`. After the first document, `on_error` may word it instead.
        """
        has_begun = False
        try:
            async with aclosing(documents):
                async for each in documents:
                    has_begun = True
                    await self.send(request, each if isinstance(each, bytes) else self.frame(each))
        except HttpError as error:
            if not has_begun:
                raise
            last = on_error(error) if on_error else self.format_error(error)[1]
            await self.send(request, self.frame(last))
        return self._stream_of(request)

    async def send(self, request: web.Request, events: bytes) -> None:
        """Write to the request's stream. The first write begins it, with the status 200."""
        await _send(request, self._stream_of(request), events)

    def _stream_of(self, request: web.Request) -> web.StreamResponse:
        if STREAM not in request:
            headers = {
                "Content-Type": self.stream_type,
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
            request[STREAM] = web.StreamResponse(headers=headers)
        return request[STREAM]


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
