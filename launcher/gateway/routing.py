"""Finds the model that a request is for."""

import operator
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext

from aiohttp import web

from launcher.backend.api import HttpError
from launcher.config import Task
from launcher.gateway.http.body import read_body
from launcher.gateway.limits import LARGEST_BODY, largest_body
from launcher.gateway.metrics import Metrics
from launcher.gateway.proxy import EngineProxy, Exchange
from launcher.units import KIB, MIB

SMALL_BODY = 512 * KIB  # always has room
BODY_BYTES_FOR_EACH_RUNNING = 4 * MIB
NO_NAMES = (None, "", "tgi")  # TGI's clients send that word in place of a name.


class Router:
    def __init__(self, proxies: Sequence[EngineProxy] = ()) -> None:
        self.proxies = proxies  # replaced whole, by the manager's thread
        self.metrics = Metrics()
        self.is_draining = False
        self.unrouted = 0  # requests whose body, which names the model, is still arriving
        self.connected_before_drain: Collection[object] = ()
        self._body_bytes = 0

    @property
    def in_flight(self) -> int:
        return self.unrouted + sum(proxy.traffic.in_flight for proxy in self.proxies)

    def find(self, name: object, task: Task | None = None) -> EngineProxy:
        """The model of this name. Any name reaches an only model, and with no name the task may be enough."""
        if len(self.proxies) == 1:
            return self.proxies[0]
        if name in NO_NAMES:
            choices = [[each for each in self.proxies if task and each.task == task]]
        else:
            likenesses = (operator.eq, _is_same_in_any_case, _is_same_without_owner)
            choices = [[each for each in self.proxies if like(each.name, str(name))] for like in likenesses]
        for found in choices:
            if len(found) == 1:
                return found[0]
        if any(proxy.task is None for proxy in self.proxies):  # Its name is not final yet, either.
            raise HttpError(503, "The server is not ready: plan.", "not_ready")
        if not self.proxies:
            raise HttpError(404, "This server has no model.", "model_not_found", "model")
        known = ", ".join(proxy.name for proxy in self.proxies)
        if name in NO_NAMES:
            raise HttpError(400, f"Say which `model` this is for: {known}.", "model_required", "model")
        message = f"There is no model {str(name)[:200]!r} here. This server has: {known}."
        raise HttpError(404, message, "model_not_found", "model")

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
                running = sum(proxy.concurrency for proxy in self.proxies)
                if self._body_bytes > max(LARGEST_BODY, BODY_BYTES_FOR_EACH_RUNNING * running):
                    raise HttpError(429, "Too many large requests are waiting.", "overloaded")

        try:
            yield hold
        finally:
            self._body_bytes -= held

    async def read_unrouted(self, request: web.Request, hold: Callable[[int], None]) -> dict[str, object]:
        if self.unrouted >= sum(proxy.queue_limit for proxy in self.proxies):
            raise HttpError(429, "Too many requests are arriving at once.", "overloaded")
        limits = [largest_body(each.upstream) if each.upstream else LARGEST_BODY for each in self.proxies]
        self.unrouted += 1
        try:
            return await read_body(request, max(limits), hold)
        finally:
            self.unrouted -= 1


ROUTER = web.AppKey("router", Router)
ROUTED_TO = web.RequestKey("routed_to", EngineProxy)


@asynccontextmanager
async def exchange_for(request: web.Request, task: Task | None = "generate") -> AsyncIterator[Exchange]:
    """Read a request, find its model, and count it as in flight. With no task, any model will do."""
    router = request.app[ROUTER]
    with router.room_for_a_body() as hold:
        # With one model, a request is refused before its body costs anything.
        body = await router.read_unrouted(request, hold) if len(router.proxies) > 1 else None
        request[ROUTED_TO] = proxy = router.find(body.get("model") if body else None, task)
        upstream = proxy.require_accepting(even_in_a_drain=request.protocol in router.connected_before_drain)
        if task:
            proxy.require_task(task)
        with proxy.count_in_flight():
            if body is None:
                body = await read_body(request, largest_body(upstream), hold)
            pipeline = await proxy.pipeline()
            # Generations are tracked where they are sent: one request may make several.
            with pipeline.tracking_pooling() if task in ("embed", "rerank") else nullcontext():
                yield Exchange(body, pipeline, proxy)


def _is_same_in_any_case(ours: str, asked: str) -> bool:
    return ours.casefold() == asked.casefold()


def _is_same_without_owner(ours: str, asked: str) -> bool:
    """Whether one name is the other with an owner or folder in front. Two owners are two models."""
    names = {name.casefold().rstrip("/") for name in (ours, asked)}
    return any(names <= {name, name.rpartition("/")[2]} for name in names)
