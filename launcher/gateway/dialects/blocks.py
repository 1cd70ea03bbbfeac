"""The base for dialects whose reply is a list of blocks: reasoning, text and tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import chain
from typing import Literal, NamedTuple

from launcher.backend.api import Delta, Events, Json, Usage, parsed
from launcher.chat_formats.tool_parser import is_json

BlockKind = Literal["reasoning", "text", "call"]


class _Piece(NamedTuple):
    """What one delta adds to one block."""

    kind: BlockKind
    block: int | str  # a call's index, or else the kind
    text: str
    logprobs: Json | None = None
    call_id: str = ""
    name: str = ""


class BlockReply(ABC):
    """Builds `document`, the whole reply. Each step also gives the documents that stream it."""

    def __init__(self, document: Json) -> None:
        self.document = document
        self._calls: set[int | str] = set()  # that have begun
        self._open: _Piece | None = None  # the first of the open block
        self._texts: list[str] = []  # of the open block
        self._held: dict[int | str, list[_Piece]] = {}  # by block

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def open_block(self, kind: BlockKind, call_id: str, name: str) -> Iterator[Json]: ...

    @abstractmethod
    def extend_block(self, kind: BlockKind, text: str, logprobs: Json | None) -> Iterator[Json]: ...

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
        held = chain.from_iterable(self._held.values())
        for document in chain(beginning, *map(self._write, held)):
            yield document
        for document in [*self._close(reason == "length"), *self.end(reason, usage, stop_text)]:
            yield document  # `document` is complete before a client learns that the last block has ended.

    async def whole(self, events: Events) -> Json:
        async for _ in self.stream(events):
            pass
        return self.document

    def _add(self, delta: Delta) -> Iterator[Json]:
        """Blocks cannot interleave, so what interrupts a call's arguments is held until the reply ends."""
        for piece in _pieces(delta):
            is_other_block = self._open and piece.block != self._open.block
            if is_other_block and (self._held or self._awaits_arguments()):
                self._held.setdefault(piece.block, []).append(piece)
            else:
                yield from self._write(piece)

    def _awaits_arguments(self) -> bool:
        return self._open is not None and self._open.kind == "call" and not is_json("".join(self._texts))

    def _write(self, piece: _Piece) -> Iterator[Json]:
        if self._open is None or piece.block != self._open.block:
            if piece.block in self._calls:
                return  # Its arguments were already whole.
            if piece.kind == "call":
                self._calls.add(piece.block)
            yield from self._close()
            self._open = piece
            self._texts = []
            yield from self.open_block(piece.kind, piece.call_id, piece.name)
        if piece.text:
            self._texts.append(piece.text)
            yield from self.extend_block(piece.kind, piece.text, piece.logprobs)

    def _close(self, is_cut_short: bool = False) -> Iterator[Json]:
        if self._open:
            yield from self.close_block(self._open.kind, "".join(self._texts), is_cut_short)


def _pieces(delta: Delta) -> Iterator[_Piece]:
    if delta.reasoning:
        yield _Piece("reasoning", "reasoning", delta.reasoning)
    if delta.text:
        yield _Piece("text", "text", delta.text, delta.logprobs)
    for call in delta.calls:
        function = call.get("function") or {}
        arguments = function.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield _Piece("call", call["index"], text, None, call.get("id") or "", function.get("name") or "")
