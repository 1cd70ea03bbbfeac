"""The requests that wait for a model to load, and the count of those that it is answering."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from launcher.backend.api import HttpError
from launcher.gateway.pipeline import Pipeline

HEARTBEAT_SECONDS = 4  # httpx gives up after 5 s of silence by default

Heartbeat = Callable[[], Awaitable[None]]


class LoadQueue:
    """Used on the gateway's thread. Other threads may read `answering`, `waiting` and `last_answer`."""

    def __init__(self) -> None:
        self.answering = 0
        self.last_answer = -math.inf  # when it ended
        self._pipeline: Pipeline | None = None  # while requests go straight through
        self._turns: list[asyncio.Future[Pipeline]] = []

    @property
    def waiting(self) -> int:
        return len(self._turns)

    @property
    def is_held(self) -> bool:
        return self._pipeline is None

    def open(self, pipeline: Pipeline) -> None:
        """Let requests through. Those that waited count as answering at once, so no eviction comes first."""
        self._pipeline = pipeline
        self.answering += len(self._turns)
        while self._turns:
            self._turns.pop(0).set_result(pipeline)

    def hold(self) -> None:
        """Make new requests wait."""
        self._pipeline = None

    def refuse_waiting(self, error: HttpError) -> None:
        while self._turns:
            self._turns.pop(0).set_exception(error)

    @asynccontextmanager
    async def turn(self, on_wait: Callable[[], None], heartbeat: Heartbeat | None) -> AsyncIterator[Pipeline]:
        """Yield the way to the engine, once there is one. `on_wait` is called if the request must wait."""
        pipeline = self._pipeline
        if pipeline:
            self.answering += 1
        else:
            pipeline = await self._wait(on_wait, heartbeat)
        try:
            yield pipeline
        finally:
            self.last_answer = time.monotonic()
            self.answering -= 1

    async def _wait(self, on_wait: Callable[[], None], heartbeat: Heartbeat | None) -> Pipeline:
        turn: asyncio.Future[Pipeline] = asyncio.get_running_loop().create_future()
        self._turns.append(turn)
        try:
            on_wait()
            while heartbeat and not turn.done():
                await asyncio.wait([turn], timeout=HEARTBEAT_SECONDS)
                if not turn.done():
                    await heartbeat()
            await asyncio.wait([turn])
        except BaseException:  # The client has gone.
            if not turn.done():
                self._turns.remove(turn)
            elif not turn.exception():
                self.answering -= 1
            raise
        return turn.result()
