"""One reply in progress. The engine's thread extends it; the request's thread reads its events."""

import random
import threading
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from .parameters import ApiError, Parameters
from .prompts import Prompt, PromptBuilder
from .text import Detokenizer, MarkerSearch

QUEUE_LIMIT = 512
CONTEXT_FOR_SPACING = 4


@dataclass(frozen=True)
class SampledToken:
    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass
class Delta:
    index: int
    text: str = ""
    sampled_tokens: list[SampledToken] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None


Events = SimpleQueue[Delta | ApiError]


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
        events: Events,
    ) -> None:
        self.prompt = prompt
        self.tokens = list(prompt.tokens)
        self.max_tokens = max_tokens
        self.sampling = parameters.sampling
        self.random = random.Random(None if self.sampling.seed is None else f"{self.sampling.seed} {index}")
        self.ended = False  # finished, failed, or abandoned by its client
        self.failed = False
        self._eos = () if parameters.ignore_eos else eos
        self._stream = parameters.stream
        self._events = events
        self._delta = Delta(index, prompt.echo)
        # Some families mark a tool call with special tokens.
        decode = partial(prompt_builder.decode, keep_special=prompt.tools is not None)
        self._text = Detokenizer(decode, prompt.tokens[-CONTEXT_FOR_SPACING:] if continues_text else ())
        self._stop = MarkerSearch(parameters.stop)
        self._calls = prompt.tools.reader() if prompt.tools else None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    def accept(self, sampled: SampledToken) -> None:
        if self.ended:
            return None
        self.tokens.append(sampled.token)
        if sampled.token in self._eos:
            return self.finish("stop")
        if sampled.logprob is not None:
            self._delta.sampled_tokens.append(sampled)
        self._write(self._stop.add(self._text.add(sampled.token)))
        if self._stop.found or self.generated >= self.max_tokens:
            return self.finish("stop" if self._stop.found else "length")
        if self._stream and (self._delta.text or self._delta.sampled_tokens):
            self._events.put(self._delta)
            self._delta = Delta(self._delta.index)
        return None

    def finish(self, reason: str) -> None:
        self._write(self._stop.add(self._text.rest()))
        if not self._stop.found:
            self._write(self._stop.held)
        if self._calls:
            text, self._delta.tool_calls = self._calls.finish()
            self._delta.text += text
        self._delta.finish_reason = "tool_calls" if self._delta.tool_calls else reason
        self.ended = True
        self._events.put(self._delta)

    def fail(self, message: str) -> None:
        self.ended = self.failed = True
        self._events.put(ApiError(message, status=500))

    def _write(self, text: str) -> None:
        self._delta.text += self._calls.add(text) if self._calls else text


class WaitingQueue:
    """The sequences that wait for the engine, first come first served."""

    def __init__(self) -> None:
        self._waiting: deque[Sequence] = deque()
        self._changed = threading.Condition()

    def submit(self, sequences: list[Sequence]) -> None:
        with self._changed:
            if sum(not waiting.ended for waiting in self._waiting) + len(sequences) > QUEUE_LIMIT:
                raise ApiError(f"The queue of {QUEUE_LIMIT} is full. Try again shortly.", status=429)
            self._waiting.extend(sequences)
            self._changed.notify()

    def take(self, wait: bool) -> Sequence | None:
        with self._changed:
            while self._waiting or wait:
                if not self._waiting:
                    self._changed.wait()
                elif not (sequence := self._waiting.popleft()).ended:
                    return sequence
            return None

    def put_back(self, sequence: Sequence) -> None:
        with self._changed:
            self._waiting.appendleft(sequence)
