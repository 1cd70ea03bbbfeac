"""HTTP to one run of the engine."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from launcher.gateway.body import encode
from launcher.gateway.errors import HttpError, parse_reply
from launcher.gateway.traffic import Traffic
from launcher.gateway.upstream import Upstream

SHORTEST_ENGINE_KEEP_ALIVE = 5  # uvicorn's and llama.cpp's; reusing an older connection races with its close
SEND_ATTEMPTS = 3
GAUGES_TIMEOUT = 2

T = TypeVar("T")


class EngineClient:
    def __init__(self, upstream: Upstream, traffic: Traffic, most_connections: int = 0) -> None:
        """Past `most_connections`, requests wait. 0 sets no limit."""
        self.upstream, self.traffic = upstream, traffic
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=most_connections, keepalive_timeout=SHORTEST_ENGINE_KEEP_ALIVE - 1
            ),
            headers=upstream.headers,
            timeout=aiohttp.ClientTimeout(),  # The watchdog decides when an engine is stuck.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
        )
        self._waiting: set[asyncio.Task[Any] | None] = set()
        self._failure: str | None = None

    async def close(self, failure: str) -> None:
        """Fails every request that waits for the engine, now or later."""
        self._failure = failure
        if waiting := [task for task in self._waiting if task]:
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting, timeout=1)
        await self._session.close()

    async def ask(self, route: str, body: dict[str, Any], request_id: str) -> dict[str, Any]:
        async with await self._post(route, body, request_id) as reply:
            return parse_reply(await self._wait(reply.read))

    async def stream(self, route: str, body: dict[str, Any], request_id: str) -> AsyncGenerator[bytes, None]:
        """Each item holds the whole server-sent events that have arrived since the last.

        Leaving early closes the connection, which is how an engine learns to stop generating.
        """
        async with await self._post(route, body, request_id) as reply:
            if reply.content_type != "text/event-stream":
                raise HttpError.from_stream(parse_reply(await self._wait(reply.read)))
            unfinished = b""
            while chunk := await self._wait(reply.content.readany):
                whole, separator, unfinished = (
                    (unfinished + chunk).replace(b"\r\n", b"\n").rpartition(b"\n\n")
                )
                if separator:
                    yield whole + separator
            if unfinished.strip():
                yield unfinished + b"\n\n"

    async def read_gauges(self, names: Mapping[str, str]) -> dict[str, list[float]]:
        """From the engine's own /metrics, with a value for each copy of the model. Nothing, if it is slow."""
        timeout = aiohttp.ClientTimeout(GAUGES_TIMEOUT)
        with suppress(aiohttp.ClientError, asyncio.TimeoutError, ValueError):
            async with self._session.get(f"{self.upstream.url}/metrics", timeout=timeout) as reply:
                starts = tuple(names.values())  # Parsing the whole page would hold up every stream.
                page = "\n".join(
                    line for line in (await reply.text()).splitlines() if line.startswith(starts)
                )
            samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
            return {key: [each.value for each in samples if each.name == name] for key, name in names.items()}
        return {}

    async def _post(self, route: str, body: dict[str, Any], request_id: str) -> aiohttp.ClientResponse:
        url, headers = self.upstream.url + route, {"X-Request-Id": request_id}
        data = encode({"model": self.upstream.model_name, **body})
        self.traffic.note_request(data)
        send = partial(self._session.post, url, data=data, headers=headers)
        reply = await self._wait(partial(_send_until_taken, send))
        if reply.status == 200:
            return reply
        async with reply:
            text = await self._wait(reply.read)
        pattern = self.upstream.api.mislabelled_errors
        is_clients_fault = reply.status == 500 and pattern and re.search(pattern.encode(), text)
        raise HttpError.from_engine(400 if is_clients_fault else reply.status, text)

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
        raise HttpError(503, f"The engine failed: {self._failure}", "engine_failed")


async def _send_until_taken(send: Callable[[], Awaitable[T]]) -> T:
    """Some builds of llama.cpp close a connection after a stream, unannounced, while we reuse it."""
    for _ in range(SEND_ATTEMPTS - 1):
        with suppress(aiohttp.ClientConnectionError):
            return await send()
    return await send()
