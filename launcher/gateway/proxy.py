"""The state that all routes share, and the way in for every request to the engine."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from aiohttp import web

from launcher.backend import Api
from launcher.gateway.adapt import adapt
from launcher.gateway.body import read_body
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.errors import HttpError
from launcher.gateway.generator import Generator
from launcher.gateway.limits import LARGEST_BODY, largest_body
from launcher.gateway.metrics import Metrics
from launcher.gateway.request import Request, read_request
from launcher.gateway.upstream import Traffic, Upstream
from launcher.settings import Task
from launcher.units import KIB, MIB
from launcher.workspace import Workspace

ROUTES = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}
SHORTEST_QUEUE = 256
WAITING_FOR_EACH_RUNNING = 4
SMALL_BODY = 512 * KIB  # always has room
BODY_BYTES_FOR_EACH_RUNNING = 4 * MIB


@dataclass(frozen=True)
class Exchange:
    """One client's request, while it has a place in the queue."""

    body: dict[str, Any]
    generator: Generator
    proxy: "EngineProxy"
    request_id: str

    def request(self, fields: Mapping[str, Any], required: str = "messages") -> Request:
        """From OpenAI's fields to a request that is valid, and that the engine can honour."""
        upstream = self.generator.upstream
        request = read_request(fields, required, upstream, self.proxy.may_fetch)
        return adapt(replace(request, id=self.request_id), upstream, self.proxy.apis)

    def require_task(self, task: Task) -> None:
        if (its := self.generator.upstream.task) != task:
            message = f"The task of {self.proxy.name} is to {its}, not to {task}: use {ROUTES[its]}."
            raise HttpError(400, message, "wrong_task", "model")


class EngineProxy:
    def __init__(self, name: str, apis: Mapping[str, Api], workspace: Workspace) -> None:
        self.name, self.apis, self.reporter = name, apis, workspace.reporter
        self.concurrency, self.may_fetch = workspace.settings.concurrency, workspace.settings.allow_image_urls
        self.traffic = Traffic()
        self.metrics = Metrics(self.traffic)
        self.created = int(time.time())
        self.plan: Mapping[str, Any] = {}
        self.is_draining = False
        self._generator: Generator | None = None
        self._body_bytes = 0
        self._has_failed = False

    @property
    def is_ready(self) -> bool:
        return self._generator is not None and not self.is_draining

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
        return "restart" if self._has_failed else "plan"

    def generator(self) -> Generator:
        if self._generator is None or self.is_draining:
            doing = self.reporter.current.title if self.reporter.current else self.stage
            raise HttpError(503, f"The server is not ready: {doing}.", "not_ready")
        return self._generator

    async def open(self, upstream: Upstream, plan: Mapping[str, Any]) -> None:
        if self.plan:
            self.metrics.restarts.inc()
        client = EngineClient(upstream, self.traffic)
        self._generator, self.plan = Generator(self.name, client, plan, self.apis, self.metrics), plan
        self.concurrency = self._generator.slots or self.concurrency
        self.metrics.describe_plan(self.name, plan)

    async def close(self, failure: str) -> None:
        generator, self._generator, self._has_failed = self._generator, None, True
        if generator:
            await generator.client.close(failure)

    @asynccontextmanager
    async def exchange(self, request: web.Request) -> AsyncIterator[Exchange]:
        generator, started, held = self.generator(), time.monotonic(), 0
        if self.traffic.in_flight >= self.concurrency + self.queue_limit:
            raise HttpError(429, f"The queue of {self.queue_limit} requests is full.", "overloaded")

        def hold(size: int) -> None:
            nonlocal held
            self._body_bytes, held = self._body_bytes + size - held, size
            room = max(LARGEST_BODY, BODY_BYTES_FOR_EACH_RUNNING * self.concurrency)
            if size > SMALL_BODY and self._body_bytes > room and self._body_bytes > size:
                raise HttpError(429, "Too many large requests are waiting.", "overloaded")

        self.traffic.in_flight += 1
        try:
            body = await read_body(request, largest_body(generator.upstream), hold)
            yield Exchange(body, generator, self, request[REQUEST_ID])
        finally:
            self._body_bytes -= held
            self.traffic.in_flight -= 1
            self.metrics.duration.observe(time.monotonic() - started)


PROXY = web.AppKey("proxy", EngineProxy)
REQUEST_ID = web.RequestKey("request_id", str)
