"""The routes that save the prefix cache to files, and restore it in a later start."""

from collections.abc import Callable
from functools import partial
from typing import BinaryIO, NamedTuple, Protocol

from launcher.workers.openai_api.generation_service import Route
from launcher.workers.openai_api.parameters import Body, Json
from launcher.workers.openai_api.sequence import WaitingQueue


class Held(NamedTuple):
    id: int
    tokens: int
    least_bytes: int


class PrefixCache(Protocol):
    """Its methods are called on the engine's thread, while no sequence runs."""

    def held(self) -> list[Held]:
        """The most recently used first."""

    def save(self, held_id: int, file: BinaryIO) -> None: ...

    def clear(self) -> None: ...

    def restore(self, file: BinaryIO) -> int | None:
        """Add a conversation that is older than all others, and return its id. None if there is no room."""


def state_routes(cache: PrefixCache, queue: WaitingQueue) -> dict[str, Route]:
    def when_idle(route: Callable[[PrefixCache, Body], Json]) -> Route:
        return lambda body: queue.run_when_idle(partial(route, cache, body))

    routes = {"list": _list, "save": _save, "restore": _restore}
    return {f"/conversations/{name}": when_idle(route) for name, route in routes.items()}


def _list(cache: PrefixCache, _: Body) -> Json:
    return {"conversations": cache.held()}


def _save(cache: PrefixCache, body: Body) -> Json:
    with open(body.take("file"), "wb") as file:
        cache.save(body.take("id"), file)
    return {}


def _restore(cache: PrefixCache, body: Body) -> Json:
    cache.clear()
    return {"ids": [_restore_one(cache, path) for path in body.take("files")]}


def _restore_one(cache: PrefixCache, path: str) -> int | None:
    try:
        with open(path, "rb") as file:
            return cache.restore(file)
    except Exception as error:  # Whatever is wrong with it, the prompt can be read again.
        print(f"A saved conversation was not restored: {type(error).__name__}", flush=True)
        return None
