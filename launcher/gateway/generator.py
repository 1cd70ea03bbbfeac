"""Answers requests with one run of the engine, in OpenAI's form whatever the engine."""

import math
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

from launcher.backend import Api
from launcher.gateway.adapt import for_engine
from launcher.gateway.collect import collect
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.errors import HttpError, parse_reply
from launcher.gateway.fan_out import fan_out
from launcher.gateway.limits import MOST_REPLIES
from launcher.gateway.load import Load, Run
from launcher.gateway.metrics import Metrics
from launcher.gateway.normalizer import ResponseNormalizer
from launcher.gateway.pooling.lengths import Limit
from launcher.gateway.pooling.pooler import Pooler
from launcher.gateway.request import Json, Request
from launcher.gateway.shared_cache import SharedCache
from launcher.gateway.stops import answer_stops, until_stop
from launcher.gateway.streams import event, payloads
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.two_passes import TwoPasses, call_opener, needs_two_passes
from launcher.gateway.usage import read_usage

USUAL_SLOTS = 4  # llama.cpp's default
PROBE_TEXT = "Hello"


class Generator:
    def __init__(
        self,
        name: str,
        client: EngineClient,
        plan: Mapping[str, Any],
        apis: Mapping[str, Api],
        metrics: Metrics,
    ) -> None:
        self.name, self.client, self.upstream, self._metrics = name, client, client.upstream, metrics
        self.tokenizer = Tokenizer(client, apis)
        self.pooler = Pooler(client)
        copies = plan.get("data_parallel", 1)  # Of an attached engine, only what the user said is known.
        self.slots = plan.get("concurrency", 0) * copies or None
        self._most_at_once = max(1, self.slots // 2) if self.slots else MOST_REPLIES
        cache_tokens = plan.get("cache_tokens", 0) * copies
        self.load = Load(self.slots, cache_tokens, metrics.queue_time.observe)
        self._cache = None
        if self.upstream.api.overflow_error and (tokens := plan.get("cache_tokens") or self.upstream.context):
            slots = self.slots or USUAL_SLOTS
            self._cache = SharedCache(client, self.tokenizer, self.load, tokens, slots)
            self._most_at_once = max(1, slots // 2)

    async def whole(self, request: Request) -> Json:
        if self._is_split(request):
            *parts, last = [part async for part in fan_out(request, self.documents, self._most_at_once)]
            return {
                **last,
                "choices": sorted((part["choices"][0] for part in parts), key=itemgetter("index")),
            }
        if answer_stops(request, self.upstream):
            return collect([chunk async for chunk in self._until_stop(request)])
        passes = await self._two_passes(request)
        return await (passes.whole(self._whole) if passes else self._whole(request))

    async def stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        """Server-sent events, without the closing [DONE]."""
        started = None  # stays so where another call of this method does the timing
        if self._is_split(request):
            source = _as_events(fan_out(request, self.documents, self._most_at_once), request)
        elif answer_stops(request, self.upstream):
            source = _as_events(self._until_stop(request), request)
        else:
            started, passes = time.monotonic(), await self._two_passes(request)
            source = passes.stream(self._stream) if passes else self._stream(request)
        async with aclosing(source):
            async for events in source:
                if started:
                    self._metrics.first_token(started)
                    started = None
                yield events

    async def documents(self, request: Request) -> AsyncGenerator[Json, None]:
        """The chunks of a stream, or else the one whole reply."""
        if not request.streams:
            yield await self.whole(request)
            return
        async with aclosing(self.stream(request)) as source:
            async for events in source:
                for payload in payloads(events):
                    yield parse_reply(payload)

    async def count_prompt(self, request: Request) -> int:
        if (counted := await self.tokenizer.count(request)) is not None:
            return counted
        fields = {name: value for name, value in request.fields.items() if not name.startswith("stream")}
        reply = await self._ask(replace(request, fields={**fields, "max_tokens": 1}))
        return int((reply.get("usage") or {}).get("prompt_tokens", 0))

    async def probe(self) -> None:
        """Ask the engine for as little as shows that it works. Raises HttpError if it does not."""
        if self.upstream.task != "generate":
            with self.tracking(Run()):
                await self._probe_pooling()
            return
        smallest = {"max_tokens": 1, "temperature": 0}
        try:
            await self._ask(Request({"prompt": PROBE_TEXT, **smallest}))
        except HttpError:  # An attached engine may only chat.
            await self._ask(Request({"messages": [{"role": "user", "content": PROBE_TEXT}], **smallest}))

    @contextmanager
    def tracking(self, run: Run) -> Iterator[Run]:
        """Count a request while the engine has it, and tell the supervisor how it ended."""
        traffic = self.client.traffic
        with self.load.track(run):
            try:
                yield run
            except HttpError as error:
                traffic.note_error(error.status)
                raise
        if self.upstream.weights.have_changed():
            raise HttpError(503, "The model's weights were overwritten during this reply.", "engine_failed")
        traffic.note_success(run.arrived)

    async def _probe_pooling(self) -> None:
        limit = Limit.of(self.upstream, None)
        if self.upstream.task == "embed":
            await self.pooler.embed([PROBE_TEXT], "", limit)
        else:
            await self.pooler.rerank(PROBE_TEXT, [PROBE_TEXT], limit)

    def _is_split(self, request: Request) -> bool:
        api = self.upstream.api
        is_one_by_one = (
            self._cache
            or not api.gives_several_replies
            or needs_two_passes(request, api)
            or answer_stops(request, self.upstream)
        )
        return request.choices > (1 if is_one_by_one else self._most_at_once)

    def _until_stop(self, request: Request) -> AsyncGenerator[Json, None]:
        async def count_usage(written: str, chunks: int) -> Json:
            prompt, generated = await self.count_prompt(request), chunks
            with suppress(HttpError):  # An attached engine may have no tokenizer.
                generated = max(chunks, len(await self.tokenizer.encode(written, add_special_tokens=False)))
            usage = {"prompt_tokens": prompt, "completion_tokens": generated}
            self._metrics.count_usage(usage)
            return {**usage, "total_tokens": prompt + generated}

        return until_stop(request, self.upstream, self.documents, count_usage)

    async def _two_passes(self, request: Request) -> TwoPasses | None:
        if not needs_two_passes(request, self.upstream.api):
            return None
        can_begin_call = request.forces_tool and await self.tokenizer.can_continue(request)
        return TwoPasses(request, await call_opener(request, self.tokenizer) if can_begin_call else None)

    async def _whole(self, request: Request) -> Json:
        document = await self._ask(request)
        self._metrics.count_usage(document.get("usage"))
        return document

    async def _ask(self, request: Request) -> Json:
        with self.tracking(_run_for(request)) as run:
            if self._cache:
                reply = await self._cache.ask(request, run)
            else:
                self.load.send(run)
                reply = await self.client.ask(request.route, for_engine(request, self.upstream), request.id)
            self.load.learn(run, read_usage(reply.get("usage")))
            return ResponseNormalizer(request, self.upstream, self.name).whole(reply)

    async def _stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        normalizer, last = ResponseNormalizer(request, self.upstream, self.name), None
        with self.tracking(_run_for(request)) as run:
            if self._cache:
                source = self._cache.stream(request, run)
            else:
                self.load.send(run)
                source = self.client.stream(request.route, for_engine(request, self.upstream), request.id)
            async with aclosing(source):
                async for events in source:
                    now, tokens = time.monotonic(), events.count(b"\n\n")  # Engines send one in each event.
                    goes_on = last is not None and tokens > 0  # A broken engine may still send a first chunk.
                    if last and tokens:
                        self._metrics.between_tokens.observe((now - last) / tokens * request.choices)
                    last = now
                    self.load.note_tokens(run, tokens)
                    if normalized := normalizer.events(events):
                        yield normalized
                    normalizer.raise_error()
                    if goes_on:
                        self.client.traffic.note_progress()
            self.load.learn(run, read_usage(normalizer.usage))
            self._metrics.count_usage(normalizer.usage)
            normalizer.require_end()


async def _as_events(chunks: AsyncGenerator[Json, None], request: Request) -> AsyncGenerator[bytes, None]:
    async with aclosing(chunks):
        async for chunk in chunks:
            if not request.wants_usage:
                chunk.pop("usage", None)
            if chunk["choices"] or chunk.get("usage"):
                yield event(chunk)


def _run_for(request: Request) -> Run:
    most = request.fields.get("max_tokens", math.inf)
    return Run(request.choices, request.characters, most, written=0 if request.streams else None)
