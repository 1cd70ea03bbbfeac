"""A pipeline stage that keeps requests from failing when llama-server's shared KV cache overflows.

Most replies end long before their limit, so more are admitted than could all reach it. If the cache does
overflow, each request goes again with room for its whole limit. A stream goes on from the text that it has
sent. One that could not, because it follows a grammar or calls tools, has that room from the start.
"""

import re
from contextlib import aclosing
from dataclasses import dataclass, field

from launcher.backend import api
from launcher.backend.api import PREFILL, Delta, Event, Events, HttpError, Request, Usage, expand, parsed

from .admission import Claim, KvAdmission

DEFAULT_SLOTS = 4
FEWEST_IMAGE_TOKENS = 64
# The second is what a full cache looks like while drafts are being checked.
OVERFLOW = re.compile("Context size has been exceeded|is not inside the current sub-batch")
UNRESUMABLE = frozenset({"logprobs", "n_probs", "echo", *PREFILL})


class AdmitAndRetry(api.BackendStage):
    """Wait for room in the KV cache, and retry if it overflows. Each request here asks for one reply."""

    def __init__(self, inner: api.Stage, engine: api.RunningEngine) -> None:
        super().__init__(inner, engine)
        self._cache_tokens = engine.cache_tokens or engine.context or 0
        self._context = engine.context or self._cache_tokens
        self._usual_reply = self._cache_tokens // (2 * (engine.concurrency or DEFAULT_SLOTS))
        self._admission = KvAdmission(self._cache_tokens)

    def __call__(self, request: Request) -> Events:
        """An attached engine may not have said how large its cache is."""
        return self._admit(request) if self._cache_tokens else self.inner(request)

    async def _admit(self, request: Request) -> Events:
        prompt_tokens = request.progress.prompt_tokens = await self._count(request)
        claim = self._claim(request, prompt_tokens)
        can_retry = not request.streams or (prompt_tokens is not None and await self._can_resume(request))
        sent = _SentReply()
        try:
            async with (
                self._admission.reserve(claim if can_retry else Claim(claim.most)),
                aclosing(self.inner(request)) as events,
            ):
                async for event in events:
                    sent.add(event)
                    yield event
            return
        except HttpError as error:
            if not OVERFLOW.search(error.message) or (sent.has_begun and not can_retry):
                raise
        if sent.has_begun:
            request = await self._remainder(sent.continuing(request), prompt_tokens or 0)
        async with (
            self._admission.reserve(Claim(claim.most), is_urgent=True),
            aclosing(parsed(self.inner(request))) as rest,
        ):
            async for event in rest:
                if isinstance(event, Usage) and sent.has_begun:  # It counted the sent text as prompt.
                    generated = event.prompt + event.generated - (prompt_tokens or 0)
                    event = Usage.of(prompt_tokens or 0, generated, event.envelope)
                yield event

    async def _remainder(self, continued: Request, prompt_tokens: int) -> Request:
        """Take the tokens that were already sent off `max_tokens`."""
        if "max_tokens" not in continued.fields:
            return continued
        written = max(0, (await self.engine.count_tokens(continued) or 0) - prompt_tokens)
        return continued.changed(max_tokens=max(1, continued.fields["max_tokens"] - written))

    async def _count(self, request: Request) -> int | None:
        """Count the prompt, and refuse too many images: the engine would first unpack them all."""
        counted = await self.engine.count_tokens(request)
        fewest = FEWEST_IMAGE_TOKENS * request.media_parts if counted is None else counted
        if request.media_parts and fewest >= self._context:
            message = f"The prompt has {fewest} tokens or more, and the context holds {self._context}."
            raise HttpError(400, message, "context_length_exceeded")
        return counted

    def _claim(self, request: Request, prompt_tokens: int | None) -> Claim:
        if prompt_tokens is None:
            return Claim(self._context, self._usual_reply)
        reply = request.fields.get("max_tokens", self._context)
        most = min(self._context, prompt_tokens + reply)
        return Claim(most, min(most, prompt_tokens + self._usual_reply))

    async def _can_resume(self, request: Request) -> bool:
        is_plain = not (request.offers_tools or request.is_constrained or UNRESUMABLE & request.fields.keys())
        return is_plain and (not request.is_chat or await self.engine.can_continue(request))


@dataclass
class _SentReply:
    """What a stream has given its client so far."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    has_begun: bool = False

    def add(self, event: Event) -> None:
        for each in expand(event):
            if isinstance(each, Delta) and (each.text or each.reasoning or each.calls):
                self.has_begun = True
                self.texts.append(each.text)
                self.thoughts.append(each.reasoning)

    def continuing(self, request: Request) -> Request:
        """The request for the rest of this reply."""
        text = "".join(self.texts)
        if request.is_chat:
            return request.continuing(text, "".join(self.thoughts))
        prompt = request.prompts[0]  # The engine takes a list of token ids and text as one prompt.
        return request.changed(prompt=prompt + text if isinstance(prompt, str) else [*prompt, text])
