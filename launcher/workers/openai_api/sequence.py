"""One reply in progress. The engine's thread extends it; the request's thread reads its events."""

import hashlib
import random
import threading
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from launcher.chat_formats.markers import MarkerSearch
from launcher.chat_formats.reasoning_parser import ReasoningParser
from launcher.chat_formats.tool_parser import ToolCallParser

from .detokenizer import Detokenizer
from .parameters import ApiError, Parameters
from .prompts import Prompt, PromptBuilder

MOST_UNREAD_EVENTS = 256  # then a stream waits for its client
UNREAD_POLL = 0.1
CONTEXT_FOR_SPACING = 4

T = TypeVar("T")


@dataclass(frozen=True)
class SampledToken:
    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass
class SequenceDelta:
    index: int
    text: str = ""
    reasoning: str = ""
    sampled_tokens: list[SampledToken] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in pieces, as OpenAI streams them
    finish_reason: str | None = None


Events = SimpleQueue[SequenceDelta | ApiError]


class Sequence:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        parameters: Parameters,
        *,
        max_tokens: int,
        eos: Collection[int],
        prompt_builder: PromptBuilder,
        continues_text: bool,
        matcher: Any,
        events: Events,
    ) -> None:
        self.prompt = prompt
        self.tokens = list(prompt.tokens)
        self.max_tokens = max_tokens
        self.cache_salt = parameters.cache_salt
        self.sampling = parameters.sampling
        self.matcher = matcher  # llguidance's, if the reply is constrained
        self.random = random.Random(None if self.sampling.seed is None else f"{self.sampling.seed} {index}")
        self.ended = False  # finished, failed, or abandoned by its client
        self.failed = False
        self.cached_tokens: int | None = None  # those of the prompt that the cache held, once it has begun
        self.stops_at_eos = bool(matcher) or not parameters.ignore_eos
        self._eos = {*(eos if self.stops_at_eos else ()), *parameters.stop_token_ids}
        self._decoder_start = len(prompt.tokens) if prompt_builder.has_encoder else 0
        self._stream = parameters.stream
        self._events = events
        self._delta = SequenceDelta(index, prompt.echo or "")
        self._scores_prompt = prompt.echo is not None and self.sampling.logprobs is not None
        self.scored = len(prompt.tokens)  # the prompt's tokens that need no log-probability, or have it
        if self._scores_prompt:
            self.scored = 0
            self.score(SampledToken(prompt.tokens[0]))
        # Some families mark a tool call or their reasoning with special tokens.
        decode = partial(prompt_builder.decode, keep_special=bool(prompt.tools or prompt.reasoning))
        self._text = Detokenizer(decode, prompt.tokens[-CONTEXT_FOR_SPACING:] if continues_text else ())
        self._stop = MarkerSearch(parameters.stop)
        self._reasoning = prompt.reasoning and ReasoningParser(prompt.reasoning, prompt.is_thinking)
        tools = prompt.tools
        self._calls = tools and ToolCallParser(tools.tool_format, tools.schemas, tools.parallel)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def decoder_tokens(self) -> list[int]:
        return self.tokens[self._decoder_start :]

    @property
    def is_scoring(self) -> bool:
        return self.scored < len(self.prompt.tokens)

    @property
    def known(self) -> int:
        """The position whose logits are needed next."""
        return self.scored if self.is_scoring else len(self.tokens)

    @property
    def reusable(self) -> list[int]:
        """The tokens that may come from a cache, which holds no logits."""
        return self.salted(self.tokens[: self.known - 1])

    @property
    def is_unread(self) -> bool:
        return self._events.qsize() >= MOST_UNREAD_EVENTS

    def salted(self, tokens: list[int]) -> list[int]:
        """The tokens as a cache compares them. A salt changes the first, so no prefix of another matches."""
        if not self.cache_salt or not tokens:
            return tokens
        digest = hashlib.sha256(ascii((self.cache_salt, tokens[0])).encode()).digest()
        return [-1 - int.from_bytes(digest[:16], "big"), *tokens[1:]]

    def begin_at(self, position: int) -> None:
        if self.cached_tokens is None:  # What it finds of its own after a pause is no saving.
            self.cached_tokens = position

    def score(self, next_in_prompt: SampledToken) -> None:
        self._delta.sampled_tokens.append(next_in_prompt)
        self.scored += 1

    def accept(self, sampled: SampledToken) -> None:
        if self.ended:
            return None
        if not self.max_tokens:
            return self.finish("length")
        self.tokens.append(sampled.token)
        is_end = sampled.token in self._eos
        # A client that scores a prompt drops the last entry, so the end token must have one.
        if sampled.logprob is not None and (self._scores_prompt or not is_end):
            self._delta.sampled_tokens.append(sampled)
        if is_end:
            return self.finish("stop")
        if self.matcher and not self.matcher.consume_token(sampled.token):
            return self.fail(f"The grammar could not be followed: {self.matcher.get_error()[:500]}", 400)
        self._write(self._stop.add(self._text.add(sampled.token)))
        if self._stop.found or self.generated >= self.max_tokens:
            return self.finish("stop" if self._stop.found else "length")
        if self._stream and self._delta != (empty := SequenceDelta(self._delta.index)):
            self._events.put(self._delta)
            self._delta = empty
        return None

    def finish(self, reason: str) -> None:
        self._write(self._stop.add(self._text.rest(), is_last=True), is_last=True)
        if self._calls:
            self._add_calls(*self._calls.finish())
        has_called = self._calls and self._calls.calls and reason == "stop"
        self._delta.finish_reason = "tool_calls" if has_called else reason
        self.ended = True
        self._events.put(self._delta)

    def fail(self, message: str, status: int = 500) -> None:
        self.ended = self.failed = True
        self._events.put(ApiError(message, status=status))

    def _write(self, text: str, is_last: bool = False) -> None:
        if self._reasoning:
            thought, text = self._reasoning.add(text, is_last)
            self._delta.reasoning += thought
        self._add_calls(*(self._calls.add(text) if self._calls else (text, [])))

    def _add_calls(self, prose: str, pieces: list[dict[str, Any]]) -> None:
        self._delta.text += prose
        self._delta.tool_calls += pieces


class WaitingQueue:
    """The sequences that wait for the engine, first come first served."""

    def __init__(self) -> None:
        self._waiting: deque[Sequence] = deque()
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()

    def submit(self, sequences: list[Sequence]) -> None:
        with self._changed:
            self._waiting.extend(sequences)
            self._changed.notify()

    def run_when_idle(self, chore: Callable[[], T]) -> T:
        """Have the engine's thread call `chore` once it has no sequence, and return the result."""
        outcome: Future[T] = Future()
        with self._changed:
            self._chores.append((chore, outcome))
            self._changed.notify()
        return outcome.result()

    def take(self, wait: bool) -> Sequence | None:
        """Remove and return the first sequence whose client is reading."""
        with self._changed:
            while True:
                sequence = next((each for each in self._waiting if each.ended or not each.is_unread), None)
                if sequence:
                    self._waiting.remove(sequence)
                    if not sequence.ended:
                        return sequence
                elif wait and self._chores:
                    self._do_chore()
                elif wait:
                    self._changed.wait(UNREAD_POLL if self._waiting else None)
                else:
                    return None

    def put_back(self, sequence: Sequence) -> None:
        with self._changed:
            self._waiting.appendleft(sequence)

    def _do_chore(self) -> None:
        chore, outcome = self._chores.popleft()
        try:
            outcome.set_result(chore())
        except Exception as error:
            outcome.set_exception(error)
