"""The innermost stage: sends a request to the engine, and parses its reply into events."""

import re
import time
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass

from launcher.backend.api import Delta, Event, Events, RawText, Request
from launcher.backend.api.events import payloads, read_events
from launcher.backend.api.http_error import cut_short
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.load import Load
from launcher.gateway.metrics import ModelMetrics

DONE = b"[DONE]"
FIRST_CHUNKS = 4  # are always parsed
# Anything but more text. Inside a JSON string a quote is escaped, so generated text cannot match.
NOT_ONLY_TEXT = re.compile(
    rb'"(?:usage": ?\{|error": ?["{]|(?:finish_reason|role|reasoning(?:_content)?)": ?"|tool_calls": ?[\[{])'
)


@dataclass
class SendToEngine:
    client: EngineClient
    load: Load
    metrics: ModelMetrics

    def __call__(self, request: Request) -> Events:
        return self._stream(request) if request.streams else self._ask(request)

    async def _ask(self, request: Request) -> Events:
        self.load.send(request.progress)
        reply = await self.client.post(request.route, self.client.upstream.request_body(request), request.id)
        for event in read_events(reply):
            yield self._with_openai_reason(event)

    async def _stream(self, request: Request) -> Events:
        self.load.send(request.progress)
        body = self.client.upstream.request_body(request)
        choices = request.choices
        may_skip_parsing = request.is_chat or "logprobs" not in request.fields  # Those may need reshaping.
        has_finished = False
        last_read = None
        async with aclosing(self.client.stream(request.route, body, request.id)) as reads:
            async for data in reads:
                now = time.monotonic()
                tokens = data.count(b"\n\n")  # Engines send one in each chunk.
                self.load.note_tokens(request.progress, tokens)
                self.client.traffic.lone_replies.note_tokens(now, tokens)
                if last_read:
                    self.metrics.between_tokens.observe((now - last_read) / tokens * choices)
                for part, is_only_text in _split(data, is_first=last_read is None):
                    if is_only_text and may_skip_parsing:
                        yield RawText(part)
                        continue
                    for payload in payloads(part):
                        if payload == DONE:
                            has_finished = True
                            continue
                        for event in read_events(payload):
                            has_finished |= isinstance(event, Delta) and bool(event.finish_reason)
                            yield self._with_openai_reason(event)
                if last_read:  # A broken engine may still send a first chunk.
                    self.client.traffic.note_progress()
                last_read = now
        if not has_finished:
            raise cut_short()

    def _with_openai_reason(self, event: Event) -> Event:
        if isinstance(event, Delta) and event.finish_reason:
            reasons = self.client.upstream.api.finish_reasons
            event.finish_reason = reasons.get(event.finish_reason, event.finish_reason)
        return event


def _split(data: bytes, is_first: bool) -> Iterator[tuple[bytes, bool]]:
    """Divide the chunks of one read into runs, and say of each whether it holds only more text."""
    if is_first:  # Later stages learn the reply's form from these.
        *first, data = data.split(b"\n\n", FIRST_CHUNKS)
        yield b"\n\n".join(first), False
    found = NOT_ONLY_TEXT.search(data)
    end = found.start() if found else len(data)
    if (done := data.find(DONE, 0, end)) >= 0:
        end = done
    boundary = data.rfind(b"\n\n", 0, end)
    if boundary >= 0:
        yield data[: boundary + 2], True
        data = data[boundary + 2 :]
    yield data, False
