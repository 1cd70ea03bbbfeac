"""One model as the gateway sees it: its state, its queue, and the way to its engine."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from launcher.backend.api import Api, Events, HttpError, Request
from launcher.backend.api.request import CHAT
from launcher.config import Settings, Task
from launcher.gateway.cache_separation import CacheSeparation
from launcher.gateway.checks.features import adapt
from launcher.gateway.checks.normalize import read_request
from launcher.gateway.engine_client import REQUEST_ID, EngineClient, engine_failure
from launcher.gateway.load_queue import Heartbeat, LoadQueue
from launcher.gateway.metrics import ModelMetrics
from launcher.gateway.model_card import ModelCard
from launcher.gateway.model_state import ModelState
from launcher.gateway.pipeline import Pipeline
from launcher.gateway.traffic import Traffic
from launcher.gateway.upstream import EMBEDDINGS, RERANK, Upstream
from launcher.workspace import Workspace

ROUTES = {"generate": CHAT, "embed": EMBEDDINGS, "rerank": RERANK}
IDLE_SECONDS = 3600  # on demand, without --idle-unload
STOPPING = "The server is stopping."
SHORTEST_QUEUE = 256
WAITING_FOR_EACH_RUNNING = 4


@dataclass(frozen=True)
class Exchange:
    """One client's request, while it counts as in flight."""

    body: dict[str, Any]
    pipeline: Pipeline
    proxy: "EngineProxy"

    async def parse_request(self, fields: Mapping[str, Any], required: str = "messages") -> Request:
        """Validate OpenAI's fields, and make of them a request that the engine and the template take."""
        upstream = self.pipeline.upstream
        request = read_request(fields, required, upstream, self.proxy.may_fetch, REQUEST_ID.get())
        return await self.pipeline.fitter.fit(adapt(request, upstream, self.proxy.apis))

    def generate_with_usage(self, request: Request) -> Events:
        """Generate with a `Usage` event even in a stream: some engines send it only if the request asks."""
        if request.streams:
            request = request.changed(stream_options={"include_usage": True})
        return self.pipeline.generate(request)


class EngineProxy:
    """One model in the gateway. Its coroutines run on the gateway's thread."""

    metrics: ModelMetrics  # from its first start on, when its name is final

    def __init__(self, name: str, apis: Mapping[str, Api], workspace: Workspace) -> None:
        self.name = name
        self.apis = apis
        self.reporter = workspace.reporter
        self.may_fetch = workspace.settings.allow_image_urls
        self.task: Task | None = None  # until the model's files are read
        self.card: ModelCard | None = None  # once it has a plan
        self.traffic = Traffic()
        self.queue = LoadQueue()
        self.created = int(time.time())
        self.plan: Mapping[str, Any] = {}
        self.upstream: Upstream | None = None  # of the latest start, even if that engine has ended
        self.caches: CacheSeparation | None = None  # of that start
        self.is_draining = False
        self.state = ModelState.STARTING
        self.must_unload = False  # as soon as its running requests have ended
        self.ensure_ready: Callable[[], None] = lambda: None  # the runner's, which loads the model
        self.wake_runner: Callable[[], None] = lambda: None  # which then sees whether to unload it
        self._pipeline: Pipeline | None = None  # while it is ready
        self._loads_on_request = False  # so requests wait for it, and do not get 503
        self._last_used = time.monotonic()
        self.use_settings(workspace.settings)

    def use_settings(self, settings: Settings) -> None:
        self.concurrency = settings.concurrency
        self.is_pinned = settings.pin
        self._usual_idle_limit = settings.idle_unload or (IDLE_SECONDS if settings.on_demand else math.inf)
        self.idle_limit = self._usual_idle_limit

    @property
    def is_loaded(self) -> bool:
        return self.state is ModelState.READY

    @property
    def is_at_rest(self) -> bool:
        """Whether it has no engine that answers, and none is being started."""
        return self.state in (ModelState.UNLOADED, ModelState.FAILED)

    @property
    def context(self) -> int | None:
        if self.upstream:
            return self.upstream.context
        return self.card.context if self.card else None

    @property
    def _can_answer(self) -> bool:
        return self.is_loaded or self._loads_on_request

    @property
    def accepts_requests(self) -> bool:
        return self._can_answer and not self.is_draining

    @property
    def idle_seconds(self) -> float:
        return 0 if self.traffic.in_flight else time.monotonic() - self._last_used

    @property
    def seconds_to_expiry(self) -> float:
        """How much longer the model stays loaded if no request comes."""
        return math.inf if self.is_pinned else self.idle_limit - self.idle_seconds

    @property
    def is_expired(self) -> bool:
        return not self.traffic.in_flight and self.seconds_to_expiry <= 0

    @property
    def must_restart(self) -> bool:
        """Whether it is idle, and only a new engine can keep the keys' caches apart."""
        return bool(self.caches and self.caches.needs_restart) and not self.traffic.in_flight

    def keep_alive(self, seconds: float) -> None:
        """Replace --idle-unload until the model is unloaded. It may still leave to make room."""
        self.idle_limit = seconds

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
        if self._loads_on_request:
            return "failed" if self.state is ModelState.FAILED else "unloaded"
        return "plan" if self.state is ModelState.STARTING else "restart"

    def require_accepting(self, even_in_a_drain: bool = False) -> None:
        if not (self._can_answer if even_in_a_drain else self.accepts_requests):
            raise self._not_ready()

    @asynccontextmanager
    async def answering(self, heartbeat: Heartbeat | None = None) -> AsyncIterator[Pipeline]:
        """Yield the way to the engine, and keep the model loaded meanwhile. An unloaded one is loaded."""
        self.require_accepting(even_in_a_drain=True)
        try:
            async with self.queue.turn(self.ensure_ready, heartbeat) as pipeline:
                yield pipeline
        finally:
            if self.queue.is_held and not self.queue.answering:
                self.wake_runner()

    async def request_unload(self) -> None:
        """Unload the model once its running requests have ended, and wait for that."""
        pipeline = self._pipeline
        if pipeline:
            self.must_unload = True
            self.wake_runner()
        while pipeline and self._pipeline is pipeline and self.must_unload:
            await asyncio.sleep(0.02)

    def require_task(self, task: Task) -> None:
        if self.upstream:
            if not self.upstream.serves(task):
                raise self.wrong_task(self.upstream.task, task)
        elif self.task and (self.task == "generate") != (task == "generate"):
            raise self.wrong_task(self.task, task)

    def wrong_task(self, its: Task, asked: Task) -> HttpError:
        message = f"The task of {self.name} is to {its}, not to {asked}: use {ROUTES[its]}."
        return HttpError(400, message, "wrong_task", "model")

    @contextmanager
    def count_in_flight(self) -> Iterator[None]:
        """Count a request until it ends, or raise 429 if there are too many. This never waits."""
        if self.traffic.in_flight >= self.concurrency + self.queue_limit:
            raise HttpError(429, f"The queue of {self.queue_limit} requests is full.", "overloaded")
        if self.is_at_rest and not self.traffic.in_flight:
            self.idle_limit = self._usual_idle_limit  # An earlier request's keep_alive led to no load.
        started = time.monotonic()
        self.traffic.in_flight += 1
        try:
            yield
        finally:
            self._last_used = time.monotonic()
            self.traffic.in_flight -= 1
            if self.upstream:
                self.metrics.duration.observe(self._last_used - started)
            if self.is_expired or self.must_restart:
                self.wake_runner()

    async def update_gauges(self, metrics: ModelMetrics) -> None:
        metrics.describe_state(
            self.accepts_requests, self.is_loaded, self.traffic.in_flight, self.reporter.durations
        )
        if self._pipeline is None:
            metrics.describe_load(0, self.traffic.in_flight, 0)
            return
        load = self._pipeline.load
        reported = await self._pipeline.upstream.api.read_load(self._pipeline.client.get)
        # Only the engine knows of requests that wait for its cache, and of prefixes that it holds once.
        held_back = min(load.running, max(0, reported.waiting - load.waiting))
        cache_use = load.cache_use if reported.cache_use is None else reported.cache_use
        metrics.describe_load(load.running - held_back, load.waiting + held_back, cache_use)

    async def open(
        self,
        upstream: Upstream,
        plan: Mapping[str, Any],
        most_connections: int,
        metrics: ModelMetrics,
        key_names: Collection[str],
    ) -> None:
        self.metrics = metrics
        if self.state in (ModelState.RESTARTING, ModelState.FAILED):
            metrics.restarts.inc()
        self.traffic.note_success(time.monotonic())  # The sanity check has just passed.
        client = EngineClient(upstream, self.traffic, most_connections)
        self.caches = CacheSeparation(upstream, self.reporter)
        self.caches.note_names(key_names)
        self._pipeline = Pipeline(client, plan, self.apis, metrics, self.caches)
        self.plan = plan
        self.upstream = upstream
        self.task = upstream.task
        self.concurrency = self._pipeline.slots or self.concurrency
        self._last_used = time.monotonic()
        self.state = ModelState.READY
        self._loads_on_request = False
        self.queue.open(self._pipeline)

    async def close(self, error: HttpError) -> None:
        """End the running requests with this error and the waiting with its message, and refuse new ones."""
        self.state = ModelState.RESTARTING
        self._loads_on_request = False
        self.queue.refuse_waiting(HttpError(503, error.message, "not_ready"))
        await self._disconnect(error)

    async def stand_by(self, failure: str) -> None:
        """End the running requests with this message. The others wait, and have the model loaded."""
        self.state = ModelState.UNLOADED
        self._loads_on_request = True
        if self.queue.waiting:
            self.ensure_ready()
        await self._disconnect(engine_failure(failure))

    async def fail_load(self, error: HttpError) -> None:
        """End the waiting requests with this error. The next request tries again."""
        self.state = ModelState.FAILED
        self._loads_on_request = True
        self.queue.refuse_waiting(error)

    async def forget_model(self) -> None:
        """Drop what is known of a model whose files or settings have changed, unless it is in use."""
        if self.is_at_rest:
            self.task = None
            self.card = None
            self.upstream = None

    def oldest_arrival(self) -> float:
        pipeline = self._pipeline
        return pipeline.load.oldest_arrival if pipeline else math.inf

    async def probe(self) -> None:
        if self._pipeline:
            await self._pipeline.probe()

    async def unload(self) -> bool:
        """Make new requests wait, and disconnect from the engine. False while it is still answering."""
        self.queue.hold()
        if self.queue.answering:
            return False
        await self.stand_by("The model was unloaded.")
        return True

    async def stay_loaded(self) -> None:
        """Take back an `unload` that had to wait."""
        if self._pipeline:
            self.queue.open(self._pipeline)

    async def _disconnect(self, error: HttpError) -> None:
        pipeline = self._pipeline
        self._pipeline = None
        self.queue.hold()
        self.must_unload = False
        if not self.queue.waiting:
            self.idle_limit = self._usual_idle_limit
        if pipeline:
            await pipeline.client.close(error)

    def _not_ready(self) -> HttpError:
        if self.is_draining:
            return HttpError(503, STOPPING, "not_ready")
        doing = self.reporter.current.title if self.reporter.current else self.stage
        return HttpError(503, f"{self.name} is not ready: {doing}.", "not_ready")
