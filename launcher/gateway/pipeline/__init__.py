"""The stages that a request passes through on its way to one start of an engine."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from launcher.backend.api import Api, HttpError, Request, RunningEngine, Stage, Usage
from launcher.backend.api.request import RequestProgress
from launcher.gateway.cache_separation import CacheSeparation
from launcher.gateway.checks.conversation import ConversationFitter
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.limits import MOST_REPLIES
from launcher.gateway.load import Load
from launcher.gateway.metrics import ModelMetrics
from launcher.gateway.pipeline.chat_cleanup import CleanUpChat
from launcher.gateway.pipeline.check_reply import CheckReply
from launcher.gateway.pipeline.fan_out import FanOut
from launcher.gateway.pipeline.full_context import ReportFullContext
from launcher.gateway.pipeline.send import SendToEngine
from launcher.gateway.pipeline.stop_strings import StopStrings, answer_stops
from launcher.gateway.pipeline.strict_calls import StrictCalls
from launcher.gateway.pipeline.tracking import TimeFirstToken, Track
from launcher.gateway.pipeline.two_passes import TwoPasses, needs_two_passes
from launcher.gateway.pooling.client import PoolingClient
from launcher.gateway.pooling.lengths import Limit
from launcher.gateway.tokens import Tokenizer

PROBE_TEXT = "Hello"


class Pipeline:
    """Answers requests with one start of an engine. `generate` is the outermost stage."""

    def __init__(
        self,
        client: EngineClient,
        plan: Mapping[str, Any],
        apis: Mapping[str, Api],
        metrics: ModelMetrics,
        caches: CacheSeparation,
    ) -> None:
        self.client = client
        self.upstream = upstream = client.upstream
        self.tokenizer = tokenizer = Tokenizer(client, apis)
        self.fitter = ConversationFitter(upstream.rules.template)
        self.pooler = PoolingClient(client, tokenizer)
        copies = plan.get("data_parallel", 1)  # Of an attached engine, only what the user said is known.
        self.slots = plan.get("concurrency", 0) * copies or None
        self.load = Load(self.slots, plan.get("cache_tokens", 0) * copies, metrics.queue_time.observe)
        slots = self.slots or upstream.api.default_concurrency()
        at_once = max(1, slots // 2) if slots else MOST_REPLIES
        engine = RunningEngine(
            upstream.context,
            plan.get("cache_tokens") or None,
            slots,
            tokenizer.count,
            tokenizer.can_continue,
            tokenizer.encode,
            upstream.rules,
            tokenizer.decode,
            tokenizer.render,
            tokenizer.ask,
        )

        # From the engine outwards: each stage wraps the one before.
        stage: Stage = SendToEngine(client, self.load, metrics)
        for backend_stage in reversed(upstream.api.stages):
            stage = backend_stage(stage, engine)
        stage = caches.wrap(stage)
        stage = ReportFullContext(stage, upstream, tokenizer)
        stage = CleanUpChat(stage, upstream)
        self._without_token_metrics = Track(stage, client, self.load, None)
        stage = Track(stage, client, self.load, metrics)
        stage = TwoPasses(stage, upstream.api, tokenizer)
        stage = StrictCalls(stage, upstream)
        stage = TimeFirstToken(stage, metrics)
        stage = StopStrings(stage, upstream, tokenizer, self.count_prompt, metrics)
        stage = FanOut(stage, at_once, self._needs_one_by_one)
        self.generate = CheckReply(stage, upstream, tokenizer)

    @contextmanager
    def tracking_pooling(self) -> Iterator[None]:
        """Count a request to embed or to rerank, as `Track` counts a generation."""
        progress = RequestProgress()
        with self._without_token_metrics.tracking(progress):
            self.load.send(progress)
            yield

    async def count_prompt(self, request: Request) -> int:
        """Count a prompt's tokens. An engine that cannot tokenize is asked to generate one token."""
        counted = await self.tokenizer.count(request)
        if counted is not None:
            return counted
        return (await self._generate_one_token(request.without_stream())).prompt

    async def probe(self) -> None:
        """Ask the engine for as little as shows that it works. Raises HttpError if it does not."""
        if self.upstream.task != "generate":
            with self.tracking_pooling():
                await self._probe_pooling()
            return
        try:
            await self._generate_one_token(Request({"prompt": PROBE_TEXT, "temperature": 0}))
        except HttpError:  # An attached engine may only chat.
            messages = [{"role": "user", "content": PROBE_TEXT}]
            await self._generate_one_token(Request({"messages": messages, "temperature": 0}))

    async def _probe_pooling(self) -> None:
        limit = Limit.of(self.upstream)
        if self.upstream.task == "embed":
            await self.pooler.embed([PROBE_TEXT], "", limit)
        else:
            await self.pooler.rerank(PROBE_TEXT, [PROBE_TEXT], limit)

    async def _generate_one_token(self, request: Request) -> Usage:
        events = [event async for event in self._without_token_metrics(request.changed(max_tokens=1))]
        return next((event for event in events if isinstance(event, Usage)), Usage())

    def _needs_one_by_one(self, request: Request) -> bool:
        """Whether the engine, or a stage that this request needs, handles only one reply."""
        api = self.upstream.api
        if not api.gives_several_replies or request.strict_functions:
            return True
        if "seed" in request.fields:  # Engines derive further seeds each in its own way.
            return True
        if request.fields.get("n", 1) > 1 and request.fields.get("temperature") == 0:  # Some refuse it.
            return True
        return needs_two_passes(request, api) or bool(answer_stops(request, self.upstream))
