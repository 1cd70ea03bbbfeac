"""The life of the whole server: every model starts, and on a stop the requests drain and the engines end."""

import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NoReturn

import psutil

from launcher.errors import StokerError
from launcher.gateway.server import Gateway
from launcher.server.life import ModelLife

STEP_STOP_SECONDS = 5  # for a step that cannot be cancelled, such as a request to the Hub
ENGINE_STOP_SECONDS = 45


def keep_serving(
    lives: Sequence[ModelLife], gateway: Gateway, on_change: Callable[[], None], on_stop: Callable[[], None]
) -> NoReturn:
    """Ends by KeyboardInterrupt, once the requests have drained; if a first start fails; or if all fail."""
    changes, running = queue.SimpleQueue[None](), dict[ModelLife, Future[None]]()
    try:
        for life in lives:
            running[life] = life.start(lambda: changes.put(None))
            running[life].add_done_callback(lambda _: changes.put(None))
        while True:
            with suppress(queue.Empty):  # A signal may reach another thread, and wake only that.
                changes.get(timeout=0.25)
                _raise_failure(running)
                on_change()
    except KeyboardInterrupt:
        on_stop()
        gateway.drain()
        raise
    finally:
        for life in lives:
            life.stop()
        _await_end(list(running.values()))


def _raise_failure(running: dict[ModelLife, Future[None]]) -> None:
    have_all_failed = all(life.failure for life in running)
    for life, future in running.items():
        if error := future.exception() if future.done() else life.failure if have_all_failed else None:
            if isinstance(error, StokerError) and len(running) > 1:
                error.message = f"{life.proxy.name}: {error.message}"
            raise error


def _await_end(running: list[Future[None]]) -> None:
    started = time.monotonic()
    while wait(running, 0.05).not_done:
        limit = ENGINE_STOP_SECONDS if psutil.Process().children() else STEP_STOP_SECONDS
        if time.monotonic() - started > limit:
            return  # The keepers end what is left, when we exit.
