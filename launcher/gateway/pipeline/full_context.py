"""The stage that reports a full context in the same words and numbers, whichever engine refused."""

import re
from contextlib import aclosing, suppress
from dataclasses import dataclass

from launcher.backend.api import Events, HttpError, Request, Stage
from launcher.backend.api.http_error import CONTEXT_FULL, context_full, too_long
from launcher.backend.api.request import CHARACTERS_PER_TOKEN
from launcher.gateway.tokens import LONG_TEXT, Tokenizer
from launcher.gateway.upstream import Upstream

NUMBER = re.compile(r"\b\d{1,9}\b")
LOWER_BOUND = re.compile(r"or more|at least|over \d")


@dataclass
class ReportFullContext:
    """Looks into every 400, since not every engine's words for a full context are known."""

    inner: Stage
    upstream: Upstream
    tokenizer: Tokenizer

    async def __call__(self, request: Request) -> Events:
        await self._refuse_if_far_too_long(request)
        has_begun = False
        try:
            async with aclosing(self.inner(request)) as events:
                async for event in events:
                    has_begun = True
                    yield event
            return
        except HttpError as error:
            if error.status != 400 or has_begun:
                raise
            counted = await self._count(request)
            room = (self.upstream.context or 0) - counted
            if not (counted and request.choices == 1 and 0 < room < (request.fields.get("max_tokens") or 0)):
                raise self._reworded(error, request, counted) from None
        # The prompt fits. Some engines refuse a limit that passes the context, which agents often send.
        async with aclosing(self.inner(request.changed(max_tokens=room))) as events:
            async for event in events:
                yield event

    async def _refuse_if_far_too_long(self, request: Request) -> None:
        """Spare the gateway and the engine from tokenizing, as a whole, a long text that cannot fit."""
        context = self.upstream.context
        rules = self.upstream.rules
        if not context or not rules.tokenizer or "truncate_prompt_tokens" in request.fields:
            return
        if request.characters <= max(LONG_TEXT, context * CHARACTERS_PER_TOKEN):
            return
        if not request.is_chat:
            texts = [prompt for prompt in request.prompts if isinstance(prompt, str)]
        elif rules.template and not request.media_parts:
            texts = [await self.tokenizer.render(request)]
        else:
            return
        for text in texts:
            fewest = await self.tokenizer.count_at_least(text)
            if fewest >= context:
                raise context_full(fewest, context, is_estimate=True)

    def _reworded(self, error: HttpError, request: Request, counted: int) -> HttpError:
        context = self.upstream.context
        if context and counted >= context:
            return context_full(counted, context)
        if error.code != CONTEXT_FULL:
            return error
        stated = max(map(int, NUMBER.findall(error.message)), default=0)
        is_all_counted = counted and not request.media_parts and request.choices == 1
        if context and stated >= context and not is_all_counted:
            return context_full(stated, context, is_estimate=bool(LOWER_BOUND.search(error.message)))
        return too_long(error.message)

    async def _count(self, request: Request) -> int:
        """The first prompt's tokens, or 0 if they cannot be counted."""
        with suppress(HttpError):
            return await self.tokenizer.count_text(request) or await self.tokenizer.count(request) or 0
        return 0
