"""Server-sent events, on their way to a client."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from typing import Any

from aiohttp import web

from launcher.gateway.errors import HttpError
from launcher.units import KIB

SLOW_READER_TIMEOUT = 60


class ClientGone(Exception):
    pass


async def send_stream(
    request: web.Request, source: AsyncGenerator[bytes, None], word_error: Callable[[HttpError], bytes]
) -> web.StreamResponse:
    """The reply begins with its first event, so that until then an error can still be a status."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    try:
        async with aclosing(source):
            async for events in source:
                await _send(request, response, events)
    except HttpError as error:
        if not response.prepared:
            raise
        await _send(request, response, word_error(error))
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


def event(document: Any) -> bytes:
    return b"data: " + json.dumps(document).encode() + b"\n\n"


def named_event(document: dict[str, Any]) -> bytes:
    return f"event: {document['type']}\n".encode() + event(document)


def payloads(events: bytes) -> Iterator[bytes]:
    return (line[5:].strip() for line in events.split(b"\n") if line.startswith(b"data:"))
