"""Answers requests with one run of the engine, in OpenAI's form whatever the engine."""

import math
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from operator import itemgetter
from typing import Any

from launcher.backend import Api
from launcher.gateway.adapt import for_engine
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.errors import parse_reply
from launcher.gateway.fan_out import fan_out
from launcher.gateway.limits import MOST_REPLIES
from launcher.gateway.load import Load, Run
from launcher.gateway.metrics import Metrics
from launcher.gateway.normalizer import ResponseNormalizer
from launcher.gateway.pooling.pooler import Pooler
from launcher.gateway.request import Json, Request
from launcher.gateway.shared_cache import SharedCache
from launcher.gateway.streams import event, payloads
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.two_passes import TwoPasses, call_opener, needs_two_passes
from launcher.gateway.usage import read_usage

USUAL_SLOTS = 4  # llama.cpp's default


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
        passes = await self._two_passes(request)
        return await (passes.whole(self._whole) if passes else self._whole(request))

    async def stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        """Server-sent events, without the closing [DONE]."""
        if self._is_split(request):
            source, started = self._merged(request), None  # Each part is timed.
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

    def _is_split(self, request: Request) -> bool:
        one_by_one = self._cache or needs_two_passes(request, self.upstream.api)
        return request.choices > (1 if one_by_one else self._most_at_once)

    async def _two_passes(self, request: Request) -> TwoPasses | None:
        if not needs_two_passes(request, self.upstream.api):
            return None
        can_begin_call = request.forces_tool and await self.tokenizer.can_continue(request)
        return TwoPasses(request, await call_opener(request, self.tokenizer) if can_begin_call else None)

    async def _whole(self, request: Request) -> Json:
        normalizer = ResponseNormalizer(request, self.upstream, self.name)
        document = normalizer.whole(await self._ask(request))
        self._metrics.count_usage(normalizer.usage)
        return document

    async def _ask(self, request: Request) -> Json:
        with self.load.track(_run_for(request)) as run:
            if self._cache:
                reply = await self._cache.ask(request, run)
            else:
                self.load.send(run)
                reply = await self.client.ask(request.route, for_engine(request, self.upstream), request.id)
            self.load.learn(run, read_usage(reply.get("usage")))
            return reply

    async def _stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        normalizer, last = ResponseNormalizer(request, self.upstream, self.name), None
        with self.load.track(run := _run_for(request)):
            if self._cache:
                source = self._cache.stream(request, run)
            else:
                self.load.send(run)
                source = self.client.stream(request.route, for_engine(request, self.upstream), request.id)
            async with aclosing(source):
                async for events in source:
                    now, tokens = time.monotonic(), events.count(b"\n\n")  # Engines send one in each event.
                    if last and tokens:
                        self._metrics.between_tokens.observe((now - last) / tokens * request.choices)
                    last = now
                    self.load.note_tokens(run, tokens)
                    if normalized := normalizer.events(events):
                        yield normalized
                    normalizer.raise_error()
            self.load.learn(run, read_usage(normalizer.usage))
        self._metrics.count_usage(normalizer.usage)
        normalizer.require_end()

    async def _merged(self, request: Request) -> AsyncGenerator[bytes, None]:
        async with aclosing(fan_out(request, self.documents, self._most_at_once)) as documents:
            async for document in documents:
                if document["choices"] or request.wants_usage:
                    yield event(document)


def _run_for(request: Request) -> Run:
    most = request.fields.get("max_tokens", math.inf)
    return Run(request.choices, request.characters, most, written=0 if request.streams else None)
