"""Sends requests to the engine, and holds the state that all routes share."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import aiohttp
from aiohttp import web

from launcher.backend import Api
from launcher.gateway.admission import KvAdmission
from launcher.gateway.body import encode
from launcher.gateway.errors import HttpError
from launcher.gateway.metrics import Metrics
from launcher.gateway.upstream import Traffic, Upstream
from launcher.workspace import Workspace

SHORTEST_QUEUE = 256
WAITING_FOR_EACH_RUNNING = 4
SHORTEST_ENGINE_KEEP_ALIVE = 5  # uvicorn's and llama.cpp's; reusing an older connection races with its close
SEND_ATTEMPTS = 3

T = TypeVar("T")


class EngineProxy:
    def __init__(self, name: str, apis: Mapping[str, Api], workspace: Workspace) -> None:
        self.name, self.apis, self.reporter = name, apis, workspace.reporter
        self.concurrency, self.may_fetch = workspace.settings.concurrency, workspace.settings.allow_image_urls
        self.traffic = Traffic()
        self.metrics = Metrics(self.traffic)
        self.created = int(time.time())
        self.plan: Mapping[str, Any] = {}
        self.is_draining = False
        self._upstream: Upstream | None = None
        self._session: aiohttp.ClientSession | None = None
        self._admission: KvAdmission | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._failure = ""

    @property
    def is_ready(self) -> bool:
        return self._upstream is not None and not self.is_draining

    @property
    def queue_limit(self) -> int:
        """The requests that may wait, besides the ones that generate."""
        return max(SHORTEST_QUEUE, WAITING_FOR_EACH_RUNNING * self.concurrency)

    @property
    def stage(self) -> str:
        if self.is_draining or self.is_ready:
            return "stopping" if self.is_draining else "ready"
        if current := self.reporter.current:
            return current.name
        return "restart" if self._failure else "plan"

    def upstream(self) -> Upstream:
        if self._upstream is None or self.is_draining:
            doing = self.reporter.current.title if self.reporter.current else self.stage
            raise HttpError(503, f"The server is not ready: {doing}.", "not_ready")
        return self._upstream

    async def open(self, upstream: Upstream, plan: Mapping[str, Any]) -> None:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=SHORTEST_ENGINE_KEEP_ALIVE - 1)
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=upstream.headers,
            timeout=aiohttp.ClientTimeout(),  # The watchdog decides when an engine is stuck.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
        )
        if self.plan:
            self.metrics.restarts.inc()
        self._upstream, self.plan = upstream, plan
        if "concurrency" in plan:  # An attached engine has no plan.
            self.concurrency = plan["concurrency"] * plan["data_parallel"]
        cache = plan.get("cache_tokens") or plan.get("context")
        self._admission = (
            KvAdmission(cache, self.concurrency) if upstream.api.overflow_error and cache else None
        )
        self.metrics.describe_plan(self.name, plan)

    async def close(self, failure: str) -> None:
        """Fails every request that is still waiting for the engine."""
        self._upstream, self._failure = None, failure
        session, self._session = self._session, None
        calls, self._calls = self._calls, set()
        for call in calls:
            call.cancel()
        if calls:
            await asyncio.wait(calls, timeout=1)
        if session:
            await session.close()

    @contextmanager
    def admitted(self) -> Iterator[Upstream]:
        upstream = self.upstream()
        if self.traffic.in_flight >= self.concurrency + self.queue_limit:
            raise HttpError(429, f"The queue of {self.queue_limit} requests is full.", "overloaded")
        self.traffic.in_flight += 1
        started = time.monotonic()
        try:
            yield upstream
        finally:
            self.traffic.in_flight -= 1
            self.metrics.duration.observe(time.monotonic() - started)

    @asynccontextmanager
    async def call(
        self, route: str, body: dict[str, Any], request: web.Request
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, which is how an engine learns to stop generating."""
        upstream, session, task = self._upstream, self._session, asyncio.current_task()
        if upstream is None or session is None or task is None:
            raise HttpError(503, f"The engine failed: {self._failure}", "engine_failed")
        calls = self._calls
        calls.add(task)
        try:
            data, headers = encode(body), {"X-Request-Id": request[REQUEST_ID]}
            send = partial(session.post, upstream.url + route, data=data, headers=headers)
            for reservation in self._reservations(body, len(data)):
                async with reservation, await self.from_engine(_send_until_taken(send)) as reply:
                    if reply.status == 200:
                        yield reply
                        return
                    text = await self.from_engine(reply.read())
                if not _matches(upstream.api.overflow_error, text):
                    break
            is_client_error = reply.status == 500 and _matches(upstream.api.mislabelled_errors, text)
            raise HttpError.from_engine(400 if is_client_error else reply.status, text)
        except asyncio.CancelledError:
            if calls is self._calls:
                raise  # The client has gone.
            raise HttpError(503, f"The engine failed: {self._failure}", "engine_failed") from None
        except (aiohttp.ClientError, ConnectionError) as error:
            raise HttpError(
                503, "The engine failed while answering, and is being replaced.", "engine_failed"
            ) from error
        finally:
            calls.discard(task)

    def _reservations(
        self, body: dict[str, Any], body_bytes: int
    ) -> Iterator[AbstractAsyncContextManager[None]]:
        """Reserve the estimated KV tokens; after an overflow, retry with the whole cache."""
        if admission := self._admission:
            yield admission.reserve(admission.estimate(body, body_bytes))
            yield admission.reserve(admission.size)
        else:
            yield nullcontext()

    async def from_engine(self, reading: Awaitable[T]) -> T:
        self.traffic.waiting += 1
        try:
            result = await reading
        finally:
            self.traffic.waiting -= 1
        self.traffic.answers += 1
        return result

    async def events(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """Each item holds the whole server-sent events that have arrived since the last."""
        unfinished = b""
        while chunk := await self.from_engine(reply.content.readany()):
            whole, separator, unfinished = (unfinished + chunk).replace(b"\r\n", b"\n").rpartition(b"\n\n")
            if separator:
                yield whole + separator
        if unfinished.strip():
            yield unfinished + b"\n\n"


async def _send_until_taken(send: Callable[[], Awaitable[T]]) -> T:
    """Some builds of llama.cpp close a connection after a stream, unannounced, while we reuse it."""
    for _ in range(SEND_ATTEMPTS - 1):
        with suppress(aiohttp.ClientConnectionError):
            return await send()
    return await send()


def _matches(pattern: str | None, text: bytes) -> bool:
    return bool(pattern and re.search(pattern.encode(), text))


PROXY = web.AppKey("proxy", EngineProxy)
REQUEST_ID = web.RequestKey("request_id", str)
