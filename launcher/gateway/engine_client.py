"""The HTTP client for one start of an engine."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import aiohttp

from launcher.backend.api.http_error import HttpError, parse_reply
from launcher.gateway.traffic import Traffic
from launcher.gateway.upstream import Upstream

KEEP_ALIVE_SECONDS = 4  # Some engines close a connection after 5, and reusing it would race with that.
SEND_ATTEMPTS = 3
GET_TIMEOUT = 2
REQUEST_ID = ContextVar("request_id", default="")  # of the client's request that is being answered

T = TypeVar("T")


class EngineClient:
    def __init__(self, upstream: Upstream, traffic: Traffic, most_connections: int = 0) -> None:
        """Past `most_connections`, requests wait. 0 sets no limit."""
        self.upstream = upstream
        self.traffic = traffic
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=most_connections, keepalive_timeout=KEEP_ALIVE_SECONDS),
            headers=upstream.headers,
            timeout=aiohttp.ClientTimeout(),  # The watchdog decides when an engine is stuck.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
        )
        self._waiting: set[asyncio.Task[Any] | None] = set()
        self._failure: HttpError | None = None

    async def close(self, failure: HttpError) -> None:
        """Fails every request that waits for the engine, now or later."""
        self._failure = failure
        if waiting := [task for task in self._waiting if task]:
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting, timeout=1)
        await self._session.close()

    async def ask(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        return parse_reply(await self.post(route, body, REQUEST_ID.get()))

    async def post(self, route: str, body: dict[str, Any], request_id: str) -> bytes:
        async with await self._send(route, body, request_id) as reply:
            return await self._wait(reply.read)

    async def stream(self, route: str, body: dict[str, Any], request_id: str) -> AsyncGenerator[bytes, None]:
        """Each item holds the whole server-sent events that have arrived since the last.

        Leaving early closes the connection, which is how an engine learns to stop generating.
        """
        async with await self._send(route, body, request_id) as reply:
            if reply.content_type != "text/event-stream":
                raise HttpError.from_stream(parse_reply(await self._wait(reply.read)))
            unfinished = b""
            while chunk := await self._wait(reply.content.readany):
                data = (unfinished + chunk).replace(b"\r\n", b"\n")
                whole, separator, unfinished = data.rpartition(b"\n\n")
                if separator:
                    yield whole + separator
            if unfinished.strip():
                yield unfinished + b"\n\n"

    async def get(self, route: str) -> str:
        """The page at a route, or "" if the engine fails or is slow."""
        timeout = aiohttp.ClientTimeout(GET_TIMEOUT)
        with suppress(aiohttp.ClientError, asyncio.TimeoutError, ValueError):
            async with self._session.get(self.upstream.url + route, timeout=timeout) as reply:
                return await reply.text()
        return ""

    async def _send(self, route: str, body: dict[str, Any], request_id: str) -> aiohttp.ClientResponse:
        headers = {"X-Request-Id": request_id}
        data = encode({"model": self.upstream.model_name, **body})
        self.traffic.note_request(data)
        send = partial(self._session.post, self.upstream.url + route, data=data, headers=headers)
        reply = await self._wait(partial(_send_until_taken, send))
        if reply.status == 200:
            return reply
        async with reply:
            raise self.upstream.api.read_error(reply.status, await self._wait(reply.read))

    async def _wait(self, read: Callable[[], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        self._waiting.add(task)
        self.traffic.waiting += 1
        try:
            if self._failure is None:
                result = await read()
                self.traffic.answers += 1
                return result
        except asyncio.CancelledError:
            if self._failure is None:
                raise  # The client has gone.
        except (aiohttp.ClientError, ConnectionError) as error:
            message = "The engine failed while answering, and is being replaced."
            raise HttpError(503, message, "engine_failed") from error
        finally:
            self.traffic.waiting -= 1
            self._waiting.discard(task)
        raise self._failure


def engine_failure(reason: str) -> HttpError:
    return HttpError(503, f"The engine failed: {reason}", "engine_failed")


def encode(body: dict[str, Any]) -> bytes:
    return as_utf8(json.dumps(body, ensure_ascii=False))


def as_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise HttpError(400, "The text holds half of a surrogate pair, so it is not Unicode.") from None


async def _send_until_taken(send: Callable[[], Awaitable[T]]) -> T:
    """Send again if the connection fails: some engines close one after a stream, while we reuse it."""
    for _ in range(SEND_ATTEMPTS - 1):
        with suppress(aiohttp.ClientConnectionError):
            return await send()
    return await send()
