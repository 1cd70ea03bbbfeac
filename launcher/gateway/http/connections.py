"""Keeps the number of clients' connections within the limit on open files."""

import asyncio
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from aiohttp import web

OPEN_FILES = 65536
RESERVED_FILES = 128  # for refusals, logs, locks and pipes, and to restart an engine
FEWEST_CONNECTIONS = 8
MOST_REFUSALS = 48  # that wait for their request
IDLE_SECONDS = 75
REQUEST_SECONDS = 1  # A new connection has this long for its request before it counts as idle.
OVERLOADED = b'{"error": {"message": "The server has too many connections.", "code": "overloaded"}}'
LAST_REPLY = (
    b"HTTP/1.1 %b\r\nConnection: close\r\nRetry-After: 1\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
)


def raise_file_limit() -> None:
    """macOS allows 256 by default, and Linux 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard % 2**63)), hard))


def most_connections() -> int:
    """From clients, and as many again to the engines."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(FEWEST_CONNECTIONS, (soft % 2**63 - RESERVED_FILES) // 2)


class Connections:
    """At the limit, the connection that has been idle longest is closed. If none is, a new one is refused."""

    def __init__(self) -> None:
        self._most = most_connections()
        self._idle: dict[web.RequestHandler, float] = {}  # oldest first, with the time from which each may go
        self._busy: set[web.RequestHandler] = set()
        self._refusals: dict[_Refusal, None] = {}  # oldest first

    def accept(self, server: web.Server) -> asyncio.Protocol:
        now = time.monotonic()
        if len(self._idle) + len(self._busy) >= self._most:
            oldest = next((connection for connection, time_up in self._idle.items() if time_up <= now), None)
            if oldest is None:
                return _Refusal(self._refusals)
            self.forget(oldest)
            if oldest.transport:
                oldest.transport.abort()  # `close` would wait for a client that does not read.
        connection = _Connection(server, self)
        self._idle[connection] = now + REQUEST_SECONDS
        return connection

    def close_idle(self) -> None:
        """Close those that wait for another request, so that their clients connect anew."""
        now = time.monotonic()
        for connection in [connection for connection, time_up in self._idle.items() if time_up <= now]:
            connection.force_close()

    def forget(self, connection: web.RequestHandler) -> None:
        self._idle.pop(connection, None)
        self._busy.discard(connection)

    @contextmanager
    def busy(self, connection: web.RequestHandler) -> Iterator[None]:
        self._idle.pop(connection, None)
        self._busy.add(connection)
        try:
            yield
        finally:
            self._busy.discard(connection)
            if connection.transport:
                self._idle[connection] = time.monotonic()


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server, connections: Connections) -> None:
        loop = asyncio.get_running_loop()
        no_log: Any = None  # aiohttp takes that, though its annotation does not.
        super().__init__(server, loop=loop, access_log=no_log, keepalive_timeout=IDLE_SECONDS)
        self._connections = connections

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.forget(self)
        super().connection_lost(exc)


class _Refusal(asyncio.Protocol):
    """Reads the request first: a connection that is closed before that is reset, and its reply is lost."""

    def __init__(self, waiting: "dict[_Refusal, None]") -> None:
        self._waiting = waiting
        self._transport: asyncio.Transport | None = None
        self._has_replied = False
        if len(waiting) >= MOST_REFUSALS:
            next(iter(waiting)).close()
        waiting[self] = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        seconds = REQUEST_SECONDS if self in self._waiting else 0
        asyncio.get_running_loop().call_later(seconds, self.close)

    def data_received(self, data: bytes) -> None:
        if data.startswith(b"GET /livez "):  # Kubernetes must not restart a server for being full.
            self._reply(b"200 OK", b'{"ok": true}')
        else:
            self._refuse()

    def connection_lost(self, exc: Exception | None) -> None:
        self._waiting.pop(self, None)
        self._transport = None

    def close(self) -> None:
        self._waiting.pop(self, None)
        self._refuse()
        if self._transport:
            self._transport.close()

    def _refuse(self) -> None:
        self._reply(b"503 Service Unavailable", OVERLOADED)

    def _reply(self, status: bytes, body: bytes) -> None:
        if self._transport and not self._transport.is_closing() and not self._has_replied:
            self._has_replied = True
            self._transport.write(LAST_REPLY % (status, len(body), body))
