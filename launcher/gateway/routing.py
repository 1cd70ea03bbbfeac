"""Finds the model that a request is for."""

import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from launcher.backend.api import HttpError
from launcher.config import Task
from launcher.errors import some_of
from launcher.gateway.http.body import read_body
from launcher.gateway.http.dialect import Dialect
from launcher.gateway.limits import LARGEST_BODY, largest_body
from launcher.gateway.metrics import Metrics
from launcher.gateway.model_admin import ModelAdmin
from launcher.gateway.proxy import SHORTEST_QUEUE, EngineProxy, Exchange
from launcher.model_names import best_matches
from launcher.models.formats.gguf_tags import tag_in_name
from launcher.units import KIB, MIB

SMALL_BODY = 512 * KIB  # always has room
BODY_BYTES_FOR_EACH_RUNNING = 4 * MIB
LONGEST_NAME = 1024
NO_NAMES = (None, "", "tgi")  # TGI's clients send that word in place of a name.
HOW_TO_ADD = "On its machine, `serve load MODEL` downloads and adds one."


class Router:
    def __init__(self, proxies: Sequence[EngineProxy] = (), on_demand: bool = False) -> None:
        self.on_demand = on_demand
        self.proxies = proxies  # replaced whole, by the manager's thread
        self.is_listing = on_demand  # until the models that the command names are there
        self.admin = ModelAdmin()  # replaced by the manager's
        self.metrics = Metrics()
        self.is_draining = False
        self.unrouted = 0  # requests whose body, which names the model, is still arriving
        self.connected_before_drain: Collection[object] = ()
        self.last_probe = -math.inf  # when another host last asked for /readyz
        self.admits_all_until = -math.inf  # in a drain
        self._body_bytes = 0

    @property
    def in_flight(self) -> int:
        return self.unrouted + sum(proxy.traffic.in_flight for proxy in self.proxies)

    @property
    def in_use(self) -> list[EngineProxy]:
        """The models without those that are only listed on demand, which may be hundreds."""
        return [each for each in self.proxies if not self.on_demand or each.plan or not each.is_at_rest]

    @property
    def is_down(self) -> bool:
        """Whether it has models, and none of them takes requests."""
        return bool(self.proxies) and not any(proxy.accepts_requests for proxy in self.proxies)

    def admits_in_a_drain(self, connection: object) -> bool:
        return connection in self.connected_before_drain or time.monotonic() < self.admits_all_until

    @property
    def routes_by_name(self) -> bool:
        """False if the server is for one model, which answers to any name."""
        return self.on_demand or len(self.proxies) != 1

    def find(self, name: object, task: Task | None = None) -> EngineProxy:
        """The model of this name. Any name reaches an only model, and with no name the task may be enough."""
        if not self.routes_by_name:
            return self.proxies[0]
        if name in NO_NAMES:
            found = [proxy for proxy in self.proxies if task and proxy.task == task]
        else:
            found = self.called(str(name))
        if len(found) == 1:
            return found[0]
        if self.is_listing or any(not (proxy.task or proxy.accepts_requests) for proxy in self.proxies):
            raise HttpError(503, "The server is not ready: plan.", "not_ready")  # No name is final yet.
        if not self.proxies:
            raise HttpError(404, f"This server has no model. {HOW_TO_ADD}", "model_not_found", "model")
        known = some_of([proxy.name for proxy in self.proxies])
        if name in NO_NAMES:
            raise HttpError(400, f"Say which `model` this is for: {known}.", "model_required", "model")
        message = f"There is no model {str(name)[:200]!r} here. This server has: {known}. {HOW_TO_ADD}"
        if found:
            message = (
                f"Several models are called {name}: {some_of([proxy.name for proxy in found])}. Name one."
            )
        raise HttpError(404, message, "model_not_found", "model")

    def called(self, name: str) -> list[EngineProxy]:
        """The models that a name may mean. A GGUF model also answers to its name with its file's tag."""
        proxies = {proxy.name: proxy for proxy in self.proxies}
        if name in proxies:
            return [proxies[name]]
        if len(name) > LONGEST_NAME:
            return []
        for proxy in self.proxies:
            card = proxy.card
            if card and card.tag and ":" not in proxy.name:
                proxies.setdefault(f"{proxy.name}:{card.tag}", proxy)
        return list(dict.fromkeys(proxies[each] for each in best_matches(name, proxies)))

    @contextmanager
    def room_for_a_body(self) -> Iterator[Callable[[int], None]]:
        """Limit the memory of request bodies.

        Yields a callback that takes the bytes read so far, and raises 429 over the limit.
        """
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._body_bytes += size - held
            held = size
            if size > SMALL_BODY and self._body_bytes > size:
                running = sum(proxy.concurrency for proxy in self.proxies if proxy.is_loaded)
                if self._body_bytes > max(LARGEST_BODY, BODY_BYTES_FOR_EACH_RUNNING * running):
                    raise HttpError(429, "Too many large requests are waiting.", "overloaded")

        try:
            yield hold
        finally:
            self._body_bytes -= held

    async def read_unrouted(self, request: web.Request, hold: Callable[[int], None]) -> dict[str, object]:
        if self.unrouted >= max(SHORTEST_QUEUE, sum(proxy.queue_limit for proxy in self.proxies)):
            raise HttpError(429, "Too many requests are arriving at once.", "overloaded")
        limit = max(map(_body_limit, self.proxies), default=LARGEST_BODY)
        self.unrouted += 1
        try:
            return await read_body(request, limit, hold)
        finally:
            self.unrouted -= 1


ROUTER = web.AppKey("router", Router)
ROUTED_TO = web.RequestKey("routed_to", EngineProxy)


async def find_model(request: web.Request, name: object, task: Task | None = None) -> EngineProxy:
    """As `Router.find`, but it also finds a model that has just come to this machine, and describes it."""
    router = request.app[ROUTER]
    if not router.on_demand:
        return router.find(name, task)
    admin = router.admin
    if name in NO_NAMES:
        await admin.refresh()
    elif not any(proxy.name == name for proxy in router.proxies):
        await admin.discover()
        if tag_in_name(str(name)[:LONGEST_NAME]) and not router.called(str(name)):
            await admin.refresh()  # Only a card shows which file a model has.
    proxy = router.find(name, task)
    await admin.describe(proxy)
    return proxy


@dataclass(frozen=True)
class Routed:
    """A request that has found its model, which may be unloaded."""

    request: web.Request
    body: dict[str, Any]
    proxy: EngineProxy
    task: Task | None

    @asynccontextmanager
    async def exchange(self, streams_in: Dialect | None = None) -> AsyncIterator[Exchange]:
        """Wait until the model is loaded. Meanwhile a stream gets the heartbeats of its dialect."""
        beat = streams_in.heartbeat(self.request.path, self.body) if streams_in else None
        heartbeat = partial(streams_in.send, self.request, beat) if streams_in and beat else None
        async with self.proxy.answering(heartbeat) as pipeline:
            if self.task:
                self.proxy.require_task(self.task)  # Only a loaded model shows all that it can do.
            # Generations are tracked where they are sent: one request may make several.
            with pipeline.tracking_pooling() if self.task in ("embed", "rerank") else nullcontext():
                yield Exchange(self.body, pipeline, self.proxy)


@asynccontextmanager
async def route(request: web.Request, task: Task | None = "generate") -> AsyncIterator[Routed]:
    """Read a request, find its model, and count it as in flight. With no task, any model will do."""
    router = request.app[ROUTER]
    with router.room_for_a_body() as hold:
        # With one model, a request is refused before its body costs anything.
        body = await router.read_unrouted(request, hold) if router.routes_by_name else None
        request[ROUTED_TO] = proxy = await find_model(request, body.get("model") if body else None, task)
        proxy.require_accepting(even_in_a_drain=router.admits_in_a_drain(request.protocol))
        if task:
            proxy.require_task(task)
        with proxy.count_in_flight():
            if body is None:
                body = await read_body(request, _body_limit(proxy), hold)
            yield Routed(request, body, proxy, task)


@asynccontextmanager
async def exchange_for(
    request: web.Request, task: Task | None = "generate", streams_in: Dialect | None = None
) -> AsyncIterator[Exchange]:
    """Route a request, and wait for its model. A route that can stream names its dialect."""
    async with route(request, task) as routed, routed.exchange(streams_in) as exchange:
        yield exchange


def _body_limit(proxy: EngineProxy) -> int:
    return largest_body(proxy.upstream) if proxy.upstream else LARGEST_BODY
