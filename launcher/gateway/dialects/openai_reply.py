"""Renders events as an OpenAI chat or completion, with the engine's own extra fields."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from launcher.backend.api import Delta, Events, Json, RawText, Request, Usage, expand, join_deltas, parsed
from launcher.backend.api.http_error import cut_short
from launcher.chat_formats.tool_parser import join_calls

DONE = b"data: [DONE]\n\n"
REASONING_FIELDS = ("reasoning_content", "reasoning")  # Clients read one or the other.


class OpenAiReply:
    def __init__(self, request: Request, model: str, backend: str) -> None:
        self._request = request
        self._model = model
        self._backend = backend
        # The text-generation client names the model "tgi". It needs more keys, and fails on [DONE].
        self._is_for_tgi_client = request.fields.get("model") == "tgi"
        self._identity: Json | None = None  # the first chunk's: several requests may make one reply
        self._begun: set[int] = set()
        self._calling: set[int] = set()

    async def chunks(self, events: Events) -> AsyncGenerator[Json | bytes, None]:
        """The stream. `RawText` passes as bytes, unless earlier chunks had another model name."""
        is_rewriting = self._is_for_tgi_client
        async with aclosing(events):
            async for event in events:
                if isinstance(event, RawText) and self._identity is not None and not is_rewriting:
                    yield event.data
                    continue
                for each in expand(event):
                    is_rewriting |= each.envelope.get("model", self._model) != self._model
                    if isinstance(each, Delta):
                        yield {**self._envelope(each), "choices": [self._choice(each)]}
                    elif self._request.wants_usage:
                        yield {**self._envelope(each), "choices": [], "usage": each.reported}
        if not self._is_for_tgi_client:
            yield DONE

    async def whole(self, events: Events) -> Json:
        """Collect the events into one reply."""
        replies: dict[int, list[Delta]] = {}
        usage = None
        async for event in parsed(events):
            if isinstance(event, Usage):
                usage = event.reported
            else:
                replies.setdefault(event.index, []).append(event)
        if not replies:
            raise cut_short()
        document = self._envelope(next(iter(replies.values()))[0])
        if self._request.is_chat:
            document["object"] = "chat.completion"
        choices = [self._choice(join_deltas(replies[index])) for index in sorted(replies)]
        return {**document, "choices": choices, "usage": usage}

    def _envelope(self, event: Delta | Usage) -> Json:
        if self._identity is None:
            self._identity = {key: event.envelope[key] for key in ("id", "created") if key in event.envelope}
        envelope = {**event.envelope, **self._identity, "model": self._model}
        if self._is_for_tgi_client:
            envelope["system_fingerprint"] = envelope.get("system_fingerprint") or self._backend
        return envelope

    def _choice(self, delta: Delta) -> Json:
        choice = delta.choice
        choice.update(index=delta.index, logprobs=delta.logprobs, finish_reason=delta.finish_reason)
        if delta.stop_text:
            choice["stop_reason"] = delta.stop_text
        if self._request.is_chat:
            choice["delta" if self._request.streams else "message"] = self._message(delta)
        else:
            choice["text"] = delta.text
        return choice

    def _message(self, delta: Delta) -> Json:
        message = delta.message
        streams = self._request.streams
        message.pop("role", None)  # Some engines repeat it, and OpenAI's client would join those.
        if delta.index not in self._begun or self._is_for_tgi_client:
            self._begun.add(delta.index)
            message["role"] = "assistant"
        if delta.calls:
            self._calling.add(delta.index)
            message["tool_calls"] = delta.calls if streams else _whole_calls(delta.calls)
        elif message.get("tool_calls") or (self._is_for_tgi_client and streams):
            message["tool_calls"] = None
        for name in REASONING_FIELDS:
            if delta.reasoning or message.get(name):
                message[name] = delta.reasoning or None
        if delta.text or message.get("content") or not streams:
            message["content"] = delta.text or (None if delta.index in self._calling else "")
        return message


def _whole_calls(pieces: list[Json]) -> list[Json]:
    calls = join_calls(pieces)
    for call in calls:
        if "custom" in call:
            call["type"] = "custom"
            del call["function"]
    return calls
