"""Keeps the number of clients' connections within the limit on open files."""

import asyncio
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from aiohttp import web

OPEN_FILES = 65536
RESERVED_FILES = 96  # for logs, locks and pipes, and to restart an engine
FEWEST_CONNECTIONS = 8
IDLE_SECONDS = 75
REFUSAL_BODY = b'{"error": {"message": "The server has too many connections.", "code": "overloaded"}}'
REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(REFUSAL_BODY), REFUSAL_BODY)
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
    """At the limit, the connection that has been idle longest is closed. If all are busy, a new one is."""

    def __init__(self) -> None:
        self._most = most_connections()
        self._idle: dict[web.RequestHandler, None] = {}  # oldest first
        self._busy: set[web.RequestHandler] = set()

    def accept(self, server: web.Server) -> asyncio.Protocol:
        if len(self._idle) + len(self._busy) >= self._most:
            if not self._idle:
                return _Refusal()
            oldest = next(iter(self._idle))
            self.forget(oldest)
            if oldest.transport:
                oldest.transport.abort()  # `close` would wait for a client that does not read.
        connection = _Connection(server, self)
        self._idle[connection] = None
        return connection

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
                self._idle[connection] = None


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
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(REFUSAL)
        transport.close()
