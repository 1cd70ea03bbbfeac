"""The base for dialects whose reply is a list of blocks: reasoning, text and tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import chain

from launcher.backend.api import Delta, Events, Json, Usage, parsed


class BlockReply(ABC):
    """Builds `document`, the whole reply. Each step also yields the documents that stream it."""

    def __init__(self, document: Json) -> None:
        self.document = document
        self._calls: set[int] = set()

    async def stream(self, events: Events) -> AsyncGenerator[Json, None]:
        """Encode each document before taking the next, since they share objects with `document`."""
        beginning = self.begin()  # It waits for the first block, so that an error can still be a status.
        reason = "stop"
        stop_text = None
        usage = Usage()
        async with aclosing(parsed(events)) as source:
            async for event in source:
                if isinstance(event, Usage):
                    usage = event
                    continue
                reason = event.finish_reason or reason
                stop_text = event.stop_text or stop_text
                if event.reasoning or event.text or event.calls:
                    for document in chain(beginning, self._add(event)):
                        yield document
        for document in chain(beginning, self.end(reason, usage, stop_text)):
            yield document

    async def whole(self, events: Events) -> Json:
        async for _ in self.stream(events):
            pass
        return self.document

    def _add(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self.add_reasoning(delta.reasoning)
        if delta.text:
            yield from self.add_text(delta.text, delta.logprobs or {})
        for call in delta.calls:
            function = call.get("function") or {}
            if call["index"] not in self._calls:
                self._calls.add(call["index"])
                yield from self.begin_call(call["id"], function.get("name") or "")
            if arguments := function.get("arguments"):
                yield self.add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def add_reasoning(self, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def add_text(self, text: str, logprobs: Json) -> Iterator[Json]: ...

    @abstractmethod
    def begin_call(self, call_id: str, name: str) -> Iterator[Json]: ...

    @abstractmethod
    def add_arguments(self, text: str) -> Json: ...

    @abstractmethod
    def end(self, reason: str, usage: Usage, stop_text: str | None) -> Iterator[Json]: ...
