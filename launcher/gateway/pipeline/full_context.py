"""The stage that reports a full context in the same words and numbers, whichever engine refused."""

import asyncio
import re
from contextlib import aclosing, suppress
from dataclasses import dataclass

from launcher.backend.api import Events, HttpError, Request, Stage
from launcher.backend.api.http_error import CONTEXT_FULL, context_full, too_long
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.upstream import Upstream
from launcher.models.templates.prompt import TemplateRefusal


@dataclass
class ReportFullContext:
    inner: Stage
    upstream: Upstream
    tokenizer: Tokenizer

    async def __call__(self, request: Request) -> Events:
        try:
            async with aclosing(self.inner(request)) as events:
                async for event in events:
                    yield event
        except HttpError as error:
            if error.status != 400:
                raise
            raise await self._reworded(error, request) from None

    async def _reworded(self, error: HttpError, request: Request) -> HttpError:
        """Any refusal counts if the prompt is too long, since not every engine's words are known."""
        context = self.upstream.context
        counted = await self._count(request) or 0
        if context and counted >= context:
            return context_full(counted, context)
        if error.code != CONTEXT_FULL:
            return error
        # Only the engine knows the tokens of images, or of the other prompts of a list.
        stated = [int(number) for number in re.findall(r"\b\d{1,9}\b", error.message)]
        if context and max(stated, default=0) >= context and (request.media_parts or not counted):
            return context_full(max(stated), context)
        return too_long(error.message)

    async def _count(self, request: Request) -> int | None:
        template = self.upstream.rules.template
        with suppress(HttpError, TemplateRefusal):
            if request.is_chat and template and not request.media_parts:
                prompt = await asyncio.to_thread(template.render, request.fields)
                return len(await self.tokenizer.encode(prompt, add_special_tokens=False))
            return await self.tokenizer.count(request)
        return None
