"""Server-sent events, on their way to a client."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from launcher.gateway.errors import HttpError
from launcher.units import KIB

SLOW_READER_TIMEOUT = 60


class ClientGone(Exception):
    pass


class EventStream:
    """A streamed reply. It begins with its first event, so that until then an error can still be a status."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        headers = {
            "Content-Type": "text/event-stream",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
        self.response = web.StreamResponse(headers=headers)

    async def send(self, events: bytes) -> None:
        transport = self._request.transport
        try:
            if not self.response.prepared:
                await self.response.prepare(self._request)
            writing = self.response.write(events)
            is_behind = transport is not None and transport.get_write_buffer_size() + len(events) > 32 * KIB
            await (asyncio.wait_for(writing, SLOW_READER_TIMEOUT) if is_behind else writing)
        except (ConnectionError, asyncio.TimeoutError) as error:
            if transport:
                transport.abort()
            raise ClientGone from error

    async def fail(self, error: HttpError) -> None:
        if not self.response.prepared:
            raise error
        await self.send(event(error.document(self._request.path)))


def event(document: Any) -> bytes:
    return b"data: " + json.dumps(document).encode() + b"\n\n"


def payloads(events: bytes) -> Iterator[bytes]:
    return (line[5:].strip() for line in events.split(b"\n") if line.startswith(b"data:"))
