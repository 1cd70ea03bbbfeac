"""The stages that count requests, for the metrics and for the supervisor."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace

from launcher.backend.api import Events, HttpError, Request, Stage, Usage
from launcher.backend.api.request import RequestProgress
from launcher.gateway.caller import current_caller
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.load import Load
from launcher.gateway.metrics import ModelMetrics


@dataclass
class Track:
    """Counts each request that goes to the engine, and its tokens."""

    inner: Stage
    client: EngineClient
    load: Load
    metrics: ModelMetrics | None  # None: the tokens are the gateway's own, and are not counted

    async def __call__(self, request: Request) -> Events:
        most = request.fields.get("max_tokens", math.inf)
        progress = RequestProgress(request.choices, request.characters, most, 0 if request.streams else None)
        usage = Usage()
        with self.tracking(progress):
            try:
                async with aclosing(self.inner(replace(request, progress=progress))) as events:
                    async for event in events:
                        if isinstance(event, Usage):
                            usage = event
                        yield event
            except (GeneratorExit, asyncio.CancelledError):
                prompt, written = self.load.estimate(progress)
                current_caller().unfinished.append(Usage.of(round(prompt), round(written), {}))
                raise
            self.load.learn(progress, usage)
            self.client.traffic.lone_replies.note_success(request, usage)
            if self.metrics:
                self.metrics.count_usage(usage)

    @contextmanager
    def tracking(self, progress: RequestProgress) -> Iterator[None]:
        """Count a request while the engine has it, and tell the supervisor how it ended."""
        self.load.add(progress)
        self.client.traffic.lone_replies.begin()
        try:
            yield
        except HttpError as error:
            self.client.traffic.note_error(error.status)
            raise
        finally:
            self.load.remove(progress)
            self.client.traffic.lone_replies.end()
        if self.client.upstream.weights.have_changed():
            raise HttpError(503, "The model's weights were overwritten during this reply.", "engine_failed")
        self.client.traffic.note_success(progress.arrived)


@dataclass
class TimeFirstToken:
    inner: Stage
    metrics: ModelMetrics

    def __call__(self, request: Request) -> Events:
        return self._timed(request) if request.streams else self.inner(request)

    async def _timed(self, request: Request) -> Events:
        started: float | None = time.monotonic()
        async with aclosing(self.inner(request)) as events:
            async for event in events:
                if started:
                    self.metrics.first_token.observe(time.monotonic() - started)
                    started = None
                yield event
