"""Renders a generation as Ollama's documents."""

import json
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from launcher.backend.api import Delta, Events, HttpError, Json, Usage, parsed
from launcher.chat_formats.tool_parser import join_calls
from launcher.gateway.checks.history import read_object
from launcher.gateway.dialects.ollama.context import pack_context
from launcher.gateway.dialects.ollama.wire import timestamp


@dataclass
class Piece:
    """What one document holds: a part of a reply, or all of it."""

    text: str = ""
    thinking: str = ""
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)


def document(model: str, is_chat: bool, piece: Piece, done_reason: str | None = None) -> Json:
    written: Json = {"role": "assistant", "content": piece.text} if is_chat else {"response": piece.text}
    if piece.thinking:
        written["thinking"] = piece.thinking
    if piece.calls:
        written["tool_calls"] = piece.calls
    if is_chat:
        written = {"message": written}
    result = {"model": model, "created_at": timestamp(), **written, "done": done_reason is not None}
    if done_reason:
        result["done_reason"] = done_reason
    if piece.logprobs:
        result["logprobs"] = piece.logprobs
    return result


class Reply:
    """One generation. Times are in nanoseconds of the monotonic clock."""

    def __init__(self, model: str, is_chat: bool, arrived: int, loaded: int, history: list[Json] | None):
        """`history` has the messages that the reply's `context` continues, if it is to have one."""
        self._model = model
        self._is_chat = is_chat
        self._arrived = arrived
        self._loaded = loaded
        self._history = history
        self._first_token: int | None = None
        self._usage = Usage()
        self._reason = "stop"
        self._texts: list[str] = []
        self._call_pieces: list[Json] = []

    async def stream(self, events: Events) -> AsyncGenerator[Json, None]:
        async with aclosing(self._pieces(events)) as pieces:
            async for piece in pieces:
                yield document(self._model, self._is_chat, piece)
        calls = self._calls()
        if calls:
            yield document(self._model, self._is_chat, Piece(calls=calls))
        yield self._last_document(Piece())

    async def whole(self, events: Events, find_calls: Callable[[Delta], None]) -> Json:
        """`find_calls` moves the tool calls that the engine has left in the text."""
        pieces = [piece async for piece in self._pieces(events)]
        joined = Delta(0, "".join(self._texts), "", self._call_pieces, None, self._reason, {}, {}, {})
        find_calls(joined)
        self._call_pieces = joined.calls
        thinking = "".join(piece.thinking for piece in pieces)
        logprobs = [entry for piece in pieces for entry in piece.logprobs]
        return self._last_document(Piece(joined.text, thinking, self._calls(), logprobs))

    async def _pieces(self, events: Events) -> AsyncGenerator[Piece, None]:
        """The text and the thinking as they come. Tool calls are held, since Ollama sends each whole."""
        async with aclosing(parsed(events)) as source:
            async for event in source:
                if isinstance(event, Usage):
                    self._usage = event
                    continue
                piece = Piece(event.text, event.reasoning, logprobs=_logprobs(event.logprobs))
                has_content = bool(piece.text or piece.thinking or piece.logprobs)
                # The chunk with only the role may come before the prompt is read.
                is_opening = event.message.get("role") and not has_content
                if self._first_token is None and not is_opening:
                    self._first_token = time.monotonic_ns()
                if event.finish_reason == "length":
                    self._reason = "length"
                self._texts.append(event.text)
                self._call_pieces += event.calls
                if has_content:
                    yield piece

    def _calls(self) -> list[Json]:
        calls = []
        for index, call in enumerate(join_calls(self._call_pieces)):
            name = call["function"].get("name")
            given = call["function"]["arguments"]
            is_cut_short = self._reason == "length"
            if not given and not is_cut_short:
                given = {}
            arguments = read_object(given if isinstance(given, str) else json.dumps(given))
            if arguments is not None:
                function = {"index": index, "name": name, "arguments": arguments}
                calls.append({"id": call.get("id"), "function": function})
            elif not is_cut_short:
                message = f"The model called {name} with arguments that are not a JSON object. Try again."
                raise HttpError(502, message, "invalid_reply")
        return calls

    def _last_document(self, piece: Piece) -> Json:
        ended = time.monotonic_ns()
        first_token = self._first_token or self._loaded
        last = document(self._model, self._is_chat, piece, self._reason)
        if self._history is not None:
            answer = {"role": "assistant", "content": "".join(self._texts)}
            last["context"] = pack_context([*self._history, answer])
        return last | {
            "total_duration": ended - self._arrived,
            "load_duration": self._loaded - self._arrived,
            "prompt_eval_count": self._usage.prompt,
            "prompt_eval_duration": first_token - self._loaded,
            "eval_count": self._usage.generated,
            "eval_duration": ended - first_token,
        }


def _logprobs(given: Json | None) -> list[Json]:
    """From either of OpenAI's forms: a chat's, or a completion's."""
    if not given:
        return []
    if "tokens" not in given:
        return list(map(_entry, given.get("content") or ()))
    entries = []
    for at, token in enumerate(given["tokens"]):
        alternatives = given["top_logprobs"][at] if given.get("top_logprobs") else None
        tops = [{"token": text, "logprob": value} for text, value in (alternatives or {}).items()]
        entries.append(_entry({"token": token, "logprob": given["token_logprobs"][at], "top_logprobs": tops}))
    return entries


def _entry(given: Json) -> Json:
    token = given["token"]
    entry = {"token": token, "logprob": given["logprob"]}
    entry["bytes"] = given.get("bytes") or list(token.encode(errors="replace"))
    if given.get("top_logprobs"):
        entry["top_logprobs"] = list(map(_entry, given["top_logprobs"]))
    return entry
