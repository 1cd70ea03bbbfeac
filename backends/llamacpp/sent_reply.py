"""What a client has been sent of a reply, so that it can go on without a gap or a repeat."""

from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.backend.api import Delta, Request, RunningEngine


class Piece(NamedTuple):
    """What a delta says, without the ids and log-probabilities that differ from run to run."""

    text: str
    reasoning: str
    calls: tuple[tuple[int, str, str], ...]  # index, name and arguments
    has_logprobs: bool

    @classmethod
    def of(cls, delta: Delta) -> "Piece":
        calls = []
        for call in delta.calls:
            function = call.get("function") or {}
            calls.append((call["index"], function.get("name") or "", function.get("arguments") or ""))
        return cls(delta.text, delta.reasoning, tuple(calls), any((delta.logprobs or {}).values()))


class Diverged(Exception):
    """A replay has written something other than what the client was sent."""


@dataclass
class SentReply:
    """The pieces that one request has sent. A replay of the request must write them again first."""

    pieces: list[Piece] = field(default_factory=list)
    replayed: int = 0

    @property
    def is_replaying(self) -> bool:
        return self.replayed < len(self.pieces)

    @property
    def has_calls(self) -> bool:
        return any(piece.calls for piece in self.pieces)

    def add(self, delta: Delta) -> None:
        piece = Piece.of(delta)
        if any(piece):
            self.pieces.append(piece)
            self.replayed += 1

    def skip(self, delta: Delta) -> None:
        """Check one delta of a replay."""
        piece = Piece.of(delta)
        if delta.finish_reason or (any(piece) and piece != self.pieces[self.replayed]):
            raise Diverged
        if any(piece):
            self.replayed += 1


async def continued(request: Request, pieces: list[Piece], engine: RunningEngine) -> Request:
    """The request for the rest of a reply that begins with these pieces."""
    text = "".join(piece.text for piece in pieces)
    if request.is_chat:
        return request.continuing(text, "".join(piece.reasoning for piece in pieces))
    prompt = request.prompts[0]
    if isinstance(prompt, str):
        return request.changed(prompt=prompt + text)
    return request.changed(prompt=[*prompt, *await engine.encode(text, False)])
