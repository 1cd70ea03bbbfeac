"""The stages that make a reply on vLLM end where it does on the other engines."""

import re
from contextlib import aclosing
from dataclasses import replace

from launcher.backend import api
from launcher.backend.api import Delta, Events, HttpError, Request, Usage, edit_deltas, parsed

LIMIT_TOO_LARGE = re.compile(r"max_tokens=\d+ ?cannot be greater|requested [1-9]\d* output tokens")


class DropEndLogprob(api.BackendStage):
    """vLLM gives the end token a log-probability. Only a client that scores a prompt counts on that."""

    def __call__(self, request: Request) -> Events:
        if not request.wants_logprobs or request.fields.get("echo"):
            return self.inner(request)
        return edit_deltas(self.inner(request), self._drop)

    def _drop(self, delta: Delta) -> None:
        if delta.finish_reason not in ("stop", "tool_calls") or not delta.logprobs:
            return
        tokens = delta.logprobs.get("tokens") or [
            each["token"] for each in delta.logprobs.get("content") or ()
        ]
        is_stop_token = isinstance(delta.choice.get("stop_reason"), int)
        if tokens and (is_stop_token or tokens[-1] in filter(None, self.engine.rules.end_tokens.values())):
            delta.logprobs = {name: values and values[:-1] for name, values in delta.logprobs.items()}


class LimitToContext(api.BackendStage):
    """vLLM refuses a `max_tokens` that the context has no room for. Without one, a chat fills the context."""

    async def __call__(self, request: Request) -> Events:
        limit = request.fields.get("max_tokens")
        if request.is_chat and limit and self.engine.context and limit >= self.engine.context:
            request = request.changed(max_tokens=None)
        try:
            async with aclosing(self.inner(request)) as events:
                async for event in events:
                    yield event
            return
        except HttpError as error:
            # Older releases subtract the prompt, which only they can count if it has images.
            if not (request.fields.get("max_tokens") and _is_about_limit(error)):
                raise
        async with aclosing(await self._again(request)) as events:
            async for event in events:
                yield event

    async def _again(self, request: Request) -> Events:
        if request.is_chat:
            return self.inner(request.changed(max_tokens=None))
        if len(request.prompts) > 1:
            return self._each_prompt(request)
        # Older releases fail a completion that has no limit, once they have generated it.
        prompt_tokens = await self.engine.count_tokens(request)
        room = None
        if self.engine.context and prompt_tokens is not None and prompt_tokens < self.engine.context:
            room = self.engine.context - prompt_tokens
        return self.inner(request.changed(max_tokens=room))

    async def _each_prompt(self, request: Request) -> Events:
        """The limit still holds for the shorter prompts of a list."""
        usages: dict[int, Usage] = {}
        for place, prompt in enumerate(request.prompts):
            async with aclosing(parsed(self(request.changed(prompt=prompt)))) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        yield replace(event, index=place * request.fields.get("n", 1) + event.index)
                    else:
                        usages[place] = event
        yield Usage.total(usages, replies_to_each=1, envelope={})


def _is_about_limit(error: HttpError) -> bool:
    return error.status == 400 and bool(LIMIT_TOO_LARGE.search(error.message))
