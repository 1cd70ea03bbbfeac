"""The stage that runs a request for many replies as one request for each."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import product

from launcher.backend.api import Delta, Events, Json, Request, Stage, Usage, parsed
from launcher.gateway.checks.seeds import engine_seed


@dataclass
class FanOut:
    inner: Stage
    at_once: int  # the most parts that run together, so that other clients get their turn
    needs_one_by_one: Callable[[Request], bool]

    def __call__(self, request: Request) -> Events:
        choices = request.choices
        if choices > self.at_once or (choices > 1 and self.needs_one_by_one(request)):
            return self._in_parts(request)
        return self.inner(request)

    async def _in_parts(self, request: Request) -> Events:
        """Yield the deltas of all parts as they come, and then their total usage."""
        parts = enumerate(_parts(request))
        arrived = asyncio.Queue[Delta | Exception | None](self.at_once)  # None: a worker has finished
        usages: dict[int, Usage] = {}

        async def work() -> None:
            try:
                for index, part in parts:
                    async with aclosing(parsed(self.inner(part))) as events:
                        async for event in events:
                            if isinstance(event, Usage):
                                usages[index] = event
                            else:
                                event.index = index
                                await arrived.put(event)
                await arrived.put(None)
            except Exception as error:
                await arrived.put(error)

        workers = [asyncio.create_task(work()) for _ in range(min(self.at_once, request.choices))]
        envelope: Json = {}
        try:
            for _ in workers:
                while (delta := await arrived.get()) is not None:
                    if isinstance(delta, Exception):
                        raise delta
                    delta.envelope.pop("timings", None)  # They would be of one part only.
                    envelope = envelope or delta.envelope
                    yield delta
        finally:
            for worker in workers:
                worker.cancel()
        yield Usage.total(usages, request.fields.get("n", 1), envelope)


def _parts(request: Request) -> Iterator[Request]:
    prompts = [{}] if request.is_chat else [{"prompt": prompt} for prompt in request.prompts]
    for index, (prompt, repeat) in enumerate(product(prompts, range(request.fields.get("n", 1)))):
        fields = {**request.fields, **prompt}
        fields.pop("n", None)
        if "seed" in fields:
            fields["seed"] = engine_seed(fields["seed"], repeat)
        if request.streams:
            fields["stream_options"] = {"include_usage": True}
        yield Request(fields, f"{request.id}-{index}", request.media_parts)
