"""The base for dialects whose reply is a list of blocks: reasoning, text and tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import chain
from typing import Literal

from launcher.backend.api import Delta, Events, Json, Usage, parsed

BlockKind = Literal["reasoning", "text", "call"]


class BlockReply(ABC):
    """Builds `document`, the whole reply. Each step also gives the documents that stream it."""

    def __init__(self, document: Json) -> None:
        self.document = document
        self._calls: set[int] = set()
        self._open_kind: BlockKind | None = None
        self._pieces: list[str] = []  # of the open block

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def open_block(self, kind: BlockKind, call_id: str, name: str) -> Iterator[Json]: ...

    @abstractmethod
    def extend_block(self, kind: BlockKind, text: str, logprobs: Json | None) -> Json: ...

    @abstractmethod
    def close_block(self, kind: BlockKind, text: str, is_cut_short: bool) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, reason: str, usage: Usage, stop_text: str | None) -> Iterator[Json]: ...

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
        for document in beginning:
            yield document
        for document in [*self._close(reason == "length"), *self.end(reason, usage, stop_text)]:
            yield document  # `document` is complete before a client learns that the last block has ended.

    async def whole(self, events: Events) -> Json:
        async for _ in self.stream(events):
            pass
        return self.document

    def _add(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("text", delta.text, delta.logprobs)
        for call in delta.calls:
            function = call.get("function") or {}
            if call["index"] not in self._calls:
                self._calls.add(call["index"])
                yield from self._open("call", call["id"], function.get("name") or "")
            if arguments := function.get("arguments"):
                yield from self._write(
                    "call", arguments if isinstance(arguments, str) else json.dumps(arguments)
                )

    def _write(self, kind: BlockKind, text: str, logprobs: Json | None = None) -> Iterator[Json]:
        if kind not in (self._open_kind, "call"):
            yield from self._open(kind)
        self._pieces.append(text)
        yield self.extend_block(kind, text, logprobs)

    def _open(self, kind: BlockKind, call_id: str = "", name: str = "") -> Iterator[Json]:
        yield from self._close()
        self._open_kind = kind
        self._pieces = []
        yield from self.open_block(kind, call_id, name)

    def _close(self, is_cut_short: bool = False) -> Iterator[Json]:
        if self._open_kind:
            yield from self.close_block(self._open_kind, "".join(self._pieces), is_cut_short)
