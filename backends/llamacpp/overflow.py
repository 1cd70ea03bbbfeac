"""A pipeline stage that lets requests share llama-server's KV cache, and loses none when it is full.

A request that is preempted, or fails in an overflow, goes again. A stream then continues from the text that
it has sent, or is replayed with the same seed. Neither can be relied on inside a tool call or under a
grammar, so a stream holds such output back until it is protected from preemption, or has finished.
"""

import asyncio
import random
import re
from collections import deque
from contextlib import aclosing
from dataclasses import replace

from launcher.backend import api
from launcher.backend.api import PREFILL, Delta, Event, Events, HttpError, RawText, Request, Usage, expand

from .admission import Claim, KvAdmission
from .answers.prompts import NOT_PARSED
from .sent_reply import Diverged, Piece, SentReply, continued

DEFAULT_SLOTS = 4
FEWEST_IMAGE_TOKENS = 64
WIDEST_MARGIN = 256  # tokens
SEEDS = 2**31
# The second is what a full cache looks like while drafts are being checked.
OVERFLOW = re.compile("Context size has been exceeded|is not inside the current sub-batch")
# Inside a JSON string a quote is escaped, so generated text cannot match.
TIMINGS = re.compile(rb',"timings":\{[^{}]*\}')
PENALTIES = ("presence_penalty", "frequency_penalty")


class AdmitAndRetry(api.BackendStage):
    """Wait for room in the KV cache, and go again if it is taken away. Each request asks for one reply."""

    def __init__(self, inner: api.Stage, engine: api.RunningEngine) -> None:
        super().__init__(inner, engine)
        self.cache_tokens = engine.cache_tokens or engine.context or 0
        self.context = engine.context or self.cache_tokens
        self.margin = min(WIDEST_MARGIN, self.cache_tokens // (4 * (engine.concurrency or DEFAULT_SLOTS)))
        self.admission = KvAdmission(self.cache_tokens, self.margin)

    def __call__(self, request: Request) -> Events:
        """An attached engine may not have said how large its cache is."""
        return self._admit(request) if self.cache_tokens else self.inner(request)

    async def _admit(self, request: Request) -> Events:
        prompt_tokens = request.progress.prompt_tokens = await self._count(request)
        reply = _Reply(self, request, prompt_tokens, await self._can_continue(request, prompt_tokens))
        async with aclosing(reply.events()) as events:
            async for event in events:
                yield event

    async def _count(self, request: Request) -> int | None:
        """Count the prompt, and refuse too many images: the engine would first unpack them all."""
        counted = await self.engine.count_tokens(request)
        fewest = FEWEST_IMAGE_TOKENS * request.media_parts if counted is None else counted
        if request.media_parts and fewest >= self.context:
            message = f"The prompt has {fewest} tokens or more, and the context holds {self.context}."
            raise HttpError(400, message, "context_length_exceeded")
        return counted

    async def _can_continue(self, request: Request, prompt_tokens: int | None) -> bool:
        if not request.streams or prompt_tokens is None:
            return False
        if request.is_constrained or any(request.fields.get(name) for name in ("echo", "suffix", *PREFILL)):
            return False
        return not request.is_chat or await self.engine.can_continue(request)


class _Reply:
    """One request, through all its attempts."""

    def __init__(
        self, stage: AdmitAndRetry, request: Request, prompt_tokens: int | None, can_continue: bool
    ) -> None:
        self._stage = stage
        self._asked = request
        self._can_continue = can_continue
        self._prompt_tokens = prompt_tokens or 0
        limit = request.fields.get("max_tokens", stage.context)
        # Only a stream shows its length, and stops at once when its connection closes.
        is_short = limit <= stage.margin
        has_logprobs = request.wants_logprobs or "n_probs" in request.fields
        streams = request.streams or not (is_short or has_logprobs)
        self._request = request
        if streams:
            self._request = request.changed(stream=True, timings_per_token=True, seed=_seed(request))
        self._claim = Claim(stage.context, 0, is_watched=False)
        if prompt_tokens is not None:
            most = min(stage.context, prompt_tokens + limit)
            self._claim = Claim(most, 0, prompt_tokens, is_watched=streams or is_short)
        self._prefilled: list[Piece] = []  # sent by earlier requests, and now a part of the prompt
        self._sent = SentReply()
        self._held: deque[Event] = deque()
        self._last: Delta | None = None
        self._written = 0  # tokens, in this attempt
        self._is_retry = False

    async def events(self) -> Events:
        while True:
            try:
                async with aclosing(self._attempt()) as events:
                    async for event in events:
                        yield event
                return
            except _Preempted:
                # Twice the room each time, so that all attempts together cost at most twice the last.
                expected = self._claim.prompt + 2 * max(self._written, self._stage.margin)
                self._claim.expected = min(self._claim.most, max(expected, self._claim.expected or 0))
                replays = _is_reproducible(self._asked)
            except HttpError as error:
                if NOT_PARSED.search(error.message) and self._request.streams and not self._asked.streams:
                    # A later stage can take back only a reply of which it has passed on nothing.
                    self._request = self._asked.changed(seed=self._request.fields["seed"])
                    self._claim.is_watched = False
                elif OVERFLOW.search(error.message) and self._claim.expected is not None:
                    self._claim.expected = None
                else:
                    raise
                replays = _is_reproducible(self._asked)
            except Diverged:
                if not self._is_continuable:
                    message = "The engine's KV cache overflowed during this reply. Send the request again."
                    raise HttpError(503, message, "engine_failed") from None
                replays = False
            self._is_retry = True
            if replays or not (self._sent.pieces and self._is_continuable):
                continue
            if not await self._continue():
                for event in self._ending_at_limit():
                    yield event
                return

    @property
    def _is_continuable(self) -> bool:
        return self._can_continue and not self._sent.has_calls

    async def _attempt(self) -> Events:
        """Send the request once. A task reads the reply, so that a slow client cannot hide its length."""
        self._held.clear()
        self._sent.replayed = self._written = 0
        self._claim.is_protected = False
        ready = asyncio.Queue[Event | None]()
        reader = asyncio.create_task(self._read(ready))
        reader.add_done_callback(lambda _: ready.put_nowait(None))
        try:
            while (event := await ready.get()) is not None:
                yield event
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)
        if reader.cancelled():
            raise _Preempted
        reader.result()

    async def _read(self, ready: "asyncio.Queue[Event | None]") -> None:
        admission = self._stage.admission
        task = asyncio.current_task()
        assert task
        has_finished = False
        async with (
            admission.reserve(self._claim, task.cancel),
            aclosing(self._stage.inner(self._request)) as events,
        ):
            async for event in events:
                for each in expand(event):
                    self._count_written(each)
                    has_finished |= isinstance(each, Delta) and bool(each.finish_reason)
                self._claim.is_protected |= has_finished
                admission.note_written(self._claim, self._written)
                if not admission.is_running(self._claim):
                    raise _Preempted
                self._held.extend(self._new_events(event))
                while self._asked.streams and self._held and self._may_send(self._held[0]):
                    ready.put_nowait(self._record(self._held.popleft()))
        for event in self._whole_reply():
            ready.put_nowait(event)

    def _count_written(self, event: Delta | Usage) -> None:
        """Read the engine's own count. A chunk may hold several tokens, as one with an emoji does."""
        if isinstance(event, Usage):
            return
        self._last = event
        timings = event.envelope.get("timings")
        if isinstance(timings, dict):
            self._written = timings.get("predicted_n", 0)
            if not self._claim.is_watched:  # Its prompt may have images that could not be counted.
                self._claim.prompt = timings.get("prompt_n", 0) + timings.get("cache_n", 0)

    def _new_events(self, event: Event) -> list[Event]:
        """An event as the client should get it, less what a replay repeats."""
        hides_timings = self._request.streams and not self._asked.fields.get("timings_per_token")
        new: list[Event] = []
        for each in expand(event):
            if isinstance(each, Usage):
                new.append(self._total(each))
            elif self._sent.is_replaying:
                self._sent.skip(each)
            else:
                if hides_timings and not each.finish_reason:
                    each.envelope.pop("timings", None)
                new.append(each)
        if not isinstance(event, RawText) or self._is_retry:  # A retry's chunks have another id.
            return new
        if hides_timings:
            event.data = TIMINGS.sub(b"", event.data)
        return [event]

    def _may_send(self, event: Event) -> bool:
        """Whether the reply could go on after this event, or will not have to."""
        for each in expand(event):
            is_binding = isinstance(each, Delta) and (
                each.calls or (not self._can_continue and any(Piece.of(each)))
            )
            if is_binding:
                return self._stage.admission.protect(self._claim)
        return True

    def _record(self, event: Event) -> Event:
        for each in expand(event):
            if isinstance(each, Delta):
                self._sent.add(each)
        return event

    def _whole_reply(self) -> list[Event]:
        """What is still held at the end, which is all of a reply that the client did not want streamed."""
        events = [each for event in self._held for each in expand(event)]
        if self._asked.streams or not self._request.streams:
            return list(events)
        whole = api.join_deltas([event for event in events if isinstance(event, Delta)])
        usages = [event for event in events if isinstance(event, Usage)]
        for usage in usages:
            whole.envelope = {**whole.envelope, **usage.envelope}  # It has the timings.
        return [whole, *usages[-1:]]

    def _total(self, usage: Usage) -> Usage:
        """The engine counts the prefilled part of the reply as prompt."""
        if not self._prefilled:
            return usage
        generated = usage.prompt + usage.generated - self._prompt_tokens
        return Usage.of(self._prompt_tokens, generated, usage.envelope)

    async def _continue(self) -> bool:
        """Move what was sent into the prompt. False if that leaves no room for another token."""
        self._prefilled += self._sent.pieces
        self._sent = SentReply()
        request = await continued(self._asked, self._prefilled, self._stage.engine)
        self._claim.prompt = await self._stage.engine.count_tokens(request) or self._prompt_tokens
        left = self._claim.most - max(self._claim.prompt, self._prompt_tokens)
        if "max_tokens" in request.fields:
            request = request.changed(max_tokens=left)
        # The same seed would draw the same random numbers again.
        seed = (self._request.fields["seed"] + 1) % SEEDS
        self._request = request.changed(timings_per_token=True, seed=seed)
        return left > 0

    def _ending_at_limit(self) -> list[Event]:
        assert self._last
        envelope = {name: value for name, value in self._last.envelope.items() if name != "timings"}
        last = replace(self._last, text="", reasoning="", calls=[], logprobs=None, finish_reason="length")
        last.envelope = envelope
        return [last, Usage.of(self._prompt_tokens, self._claim.most - self._prompt_tokens, envelope)]


class _Preempted(Exception):
    """The request's room in the cache went to another."""


def _seed(request: Request) -> int:
    """Every request has a seed, so that it can be replayed."""
    seed = request.fields.get("seed", -1)
    return random.randrange(SEEDS) if seed == -1 else int(seed)


def _is_reproducible(request: Request) -> bool:
    """Whether a client could tell a continued reply from an undisturbed one, so that a replay is tried first.

    Continuing is quicker, but it tokenizes the text anew, and restarts the random numbers and the penalties.
    """
    fields = request.fields
    is_greedy = fields.get("temperature") == 0 or fields.get("top_k") == 1
    return is_greedy or fields.get("seed", -1) != -1 or any(fields.get(name) for name in PENALTIES)
