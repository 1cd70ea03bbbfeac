"""The stage that looks for a chat's stop strings itself, where the engine's own search would not do.

Engines search the model's reasoning too, so a stop at a new line would leave no answer at all. And they do
not say which string they found.
"""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from launcher.backend.api import Delta, Events, HttpError, Request, Stage, Usage, parsed
from launcher.chat_formats.markers import MarkerSearch
from launcher.gateway.metrics import ModelMetrics
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.upstream import Upstream


def answer_stops(request: Request, upstream: Upstream) -> list[str]:
    """The stop strings that the gateway looks for. Those that end the template's turn stay the engine's."""
    may_think = upstream.reasoning is not None and upstream.reasoning.markers is not None
    if not request.is_chat or not (may_think or request.needs_stop_text):
        return []
    return [stop for stop in request.fields.get("stop", ()) if stop not in upstream.chat_stops]


@dataclass
class StopStrings:
    """Streams from the engine even for a whole reply, so that it can leave at a stop string."""

    inner: Stage
    upstream: Upstream
    tokenizer: Tokenizer
    count_prompt: Callable[[Request], Awaitable[int]]
    metrics: ModelMetrics

    def __call__(self, request: Request) -> Events:
        stops = answer_stops(request, self.upstream)
        return self._until_stop(request, stops) if stops else self.inner(request)

    async def _until_stop(self, request: Request, stops: list[str]) -> Events:
        others = [stop for stop in request.fields["stop"] if stop not in stops]
        streamed = request.changed(stream=True, stream_options={"include_usage": True}, stop=others)
        search = MarkerSearch(stops)
        thoughts: list[str] = []
        texts: list[str] = []
        async with aclosing(parsed(self.inner(streamed))) as events:
            async for event in events:
                if isinstance(event, Delta):
                    thoughts += filter(None, [event.reasoning])
                    texts += filter(None, [event.text])
                    _cut(event, search, keeps_stop=bool(request.fields.get("include_stop_str_in_output")))
                if search.found:
                    break
                yield event
        if search.found:  # The stream was left before the engine's own counts.
            yield event
            prompt = await self.count_prompt(request)
            usage = Usage.of(prompt, await self._count_written(thoughts, texts, search.found), event.envelope)
            self.metrics.count_usage(usage)
            yield usage

    async def _count_written(self, thoughts: list[str], texts: list[str], stop: str) -> int:
        """Count the reply's tokens, up to the one that completes the stop string."""
        answer = "".join(texts)
        markers = self.upstream.reasoning.markers if self.upstream.reasoning else None
        chunks = len(thoughts) + len(texts)
        with suppress(HttpError):  # An attached engine may have no tokenizer.
            tokens = await self.tokenizer.encode(answer, add_special_tokens=False)
            after_stop = await self._count_after_stop(tokens, stop)
            if thoughts and markers:
                written = f"{markers.opener}\n{''.join(thoughts)}\n{markers.closer}\n\n{answer}"
                tokens = await self.tokenizer.encode(written, add_special_tokens=False)
            return max(chunks, len(tokens) - after_stop)
        return chunks

    async def _count_after_stop(self, tokens: list[int], stop: str) -> int:
        """A busy engine sends several tokens in one chunk, so some may follow the stop string."""
        needed = len(tokens)
        while needed > 1 and stop in await self.tokenizer.decode(tokens[: needed - 1]):
            needed -= 1
        return len(tokens) - needed


def _cut(delta: Delta, search: MarkerSearch, keeps_stop: bool) -> None:
    """Hold back text that may begin a stop string, and end the reply at a whole one."""
    delta.text = search.add(delta.text, is_last=bool(delta.finish_reason or delta.calls))
    if search.found:
        delta.finish_reason = "stop"
        delta.stop_text = search.found
        delta.calls = []
        if keeps_stop:
            delta.text += search.found
