"""One model as the gateway sees it: its state, its queue, and the way to its engine."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from launcher.backend import Api
from launcher.config import Task
from launcher.gateway.adapt import adapt
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.errors import HttpError
from launcher.gateway.generator import Generator
from launcher.gateway.metrics import Metrics
from launcher.gateway.model_state import ModelState
from launcher.gateway.request import CHAT, Request, read_request
from launcher.gateway.traffic import Traffic
from launcher.gateway.upstream import EMBEDDINGS, RERANK, Upstream
from launcher.workspace import Workspace

ROUTES = {"generate": CHAT, "embed": EMBEDDINGS, "rerank": RERANK}
SHORTEST_QUEUE = 256
WAITING_FOR_EACH_RUNNING = 4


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


class EngineProxy:
    """One model in the gateway. Its coroutines run on the gateway's thread."""

    def __init__(self, name: str, apis: Mapping[str, Api], workspace: Workspace) -> None:
        self.name, self.apis, self.reporter = name, apis, workspace.reporter
        self.concurrency, self.may_fetch = workspace.settings.concurrency, workspace.settings.allow_image_urls
        self.task: Task | None = None  # until the model's files are read
        self.traffic = Traffic()
        self.metrics = Metrics(self.traffic)
        self.created = int(time.time())
        self.plan: Mapping[str, Any] = {}
        self.upstream: Upstream | None = None  # of the latest start, even if that engine has ended
        self.is_draining = False
        self.state = ModelState.STARTING
        self.ensure_ready: Callable[[], None] = lambda: None  # the manager's, which loads the model
        self._generator: Generator | None = None  # while it is ready
        self._reload_ended = asyncio.Event()
        self._last_used = time.monotonic()

    @property
    def is_loaded(self) -> bool:
        return self.state is ModelState.READY

    @property
    def _awaits_reload(self) -> bool:
        is_reloading = self.state is ModelState.STARTING and self.upstream is not None
        return is_reloading or self.state is ModelState.UNLOADED

    @property
    def _can_answer(self) -> bool:
        return self.is_loaded or self._awaits_reload

    @property
    def is_ready(self) -> bool:
        return self._can_answer and not self.is_draining

    @property
    def idle_seconds(self) -> float:
        return 0 if self.traffic.in_flight else time.monotonic() - self._last_used

    @property
    def queue_limit(self) -> int:
        """The requests that may wait, besides the ones that generate."""
        return max(SHORTEST_QUEUE, WAITING_FOR_EACH_RUNNING * self.concurrency)

    @property
    def stage(self) -> str:
        """What /readyz says that the model is doing."""
        if self.is_draining:
            return "stopping"
        if self.is_loaded:
            return "ready"
        if current := self.reporter.current:
            return current.name
        if self._awaits_reload:
            return "unloaded"
        return "plan" if self.state is ModelState.STARTING else "restart"

    def require_ready(self, even_in_a_drain: bool = False) -> Upstream:
        """Returns what is known of the engine, and does not load it."""
        if not (self._can_answer if even_in_a_drain else self.is_ready) or not self.upstream:
            raise self._not_ready()
        return self.upstream

    async def generator(self) -> Generator:
        if self._awaits_reload:
            self.ensure_ready()
            await self._reload_ended.wait()
        if self._generator is None:
            raise self._not_ready()
        return self._generator

    def require_task(self, task: Task) -> None:
        if self.upstream and not self.upstream.serves(task):
            raise self.wrong_task(self.upstream.task, task)

    def wrong_task(self, its: Task, asked: Task) -> HttpError:
        message = f"The task of {self.name} is to {its}, not to {asked}: use {ROUTES[its]}."
        return HttpError(400, message, "wrong_task", "model")

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        if self.traffic.in_flight >= self.concurrency + self.queue_limit:
            raise HttpError(429, f"The queue of {self.queue_limit} requests is full.", "overloaded")
        started = time.monotonic()
        self.traffic.in_flight += 1
        try:
            yield
        finally:
            self._last_used = time.monotonic()
            self.traffic.in_flight -= 1
            self.metrics.duration.observe(self._last_used - started)

    async def update_metrics(self) -> None:
        self.metrics.describe_state(self.is_ready, self.is_loaded, self.reporter.durations)
        if not (generator := self._generator):
            return self.metrics.describe_load(0, self.traffic.in_flight, 0)
        load, gauges = generator.load, generator.upstream.api.load_gauges
        own = await generator.client.read_gauges(gauges) if gauges else {}
        # Only the engine knows of requests that wait for its cache, and of prefixes that it holds once.
        held_back = min(load.running, max(0, round(sum(own.get("waiting", ()))) - load.waiting))
        cache_use = max(own["cache_use"]) if own.get("cache_use") else load.cache_use
        return self.metrics.describe_load(load.running - held_back, load.waiting + held_back, cache_use)

    async def open(self, upstream: Upstream, plan: Mapping[str, Any], most_connections: int) -> None:
        if self.state in (ModelState.RESTARTING, ModelState.FAILED):
            self.metrics.restarts.inc()
        self.traffic.note_success(time.monotonic())  # The sanity check has just passed.
        client = EngineClient(upstream, self.traffic, most_connections)
        self._generator = Generator(self.name, client, plan, self.apis, self.metrics)
        self.plan = plan
        self.upstream = upstream
        self.task = upstream.task
        self.concurrency = self._generator.slots or self.concurrency
        self._last_used = time.monotonic()
        self.metrics.describe_plan(self.name, plan)
        self.state = ModelState.READY
        self._reload_ended.set()

    async def close(self, failure: str) -> None:
        """End the running and the waiting requests with this message."""
        self.state = ModelState.RESTARTING
        self._reload_ended.set()
        await self._disconnect(failure)

    def oldest_arrival(self) -> float:
        generator = self._generator
        return generator.load.oldest_arrival if generator else math.inf

    async def probe(self) -> None:
        if self._generator:
            await self._generator.probe()

    async def unload(self) -> bool:
        """False if a request has come meanwhile."""
        if self.traffic.in_flight or not self._generator:
            return False
        self.state = ModelState.UNLOADED
        self._reload_ended.clear()
        await self._disconnect("The model was unloaded.")
        return True

    async def _disconnect(self, message: str) -> None:
        generator, self._generator = self._generator, None
        if generator:
            await generator.client.close(message)

    def _not_ready(self) -> HttpError:
        doing = self.reporter.current.title if self.reporter.current else self.stage
        return HttpError(503, f"{self.name} is not ready: {doing}.", "not_ready")
