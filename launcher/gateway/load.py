"""What runs, what waits and how full the cache is, counted in the same way for every engine.

This only keeps count, and holds nothing back. Engines serve in order of arrival, so a request that was sent
while every slot was taken waits until one is free.
"""

import math
import time
from collections.abc import Callable

from launcher.backend.api import Usage
from launcher.backend.api.request import CHARACTERS_PER_TOKEN, RequestProgress

FEWEST_TELLING_CHARACTERS = 1000  # In a shorter prompt, the template makes most of the tokens.
NEWEST_WEIGHT = 0.1  # of one request, in a running average
USUAL_TOKENS_PER_SECOND = 20.0


class Load:
    def __init__(self, slots: int | None, cache_tokens: int | None, on_end: Callable[[float], None]) -> None:
        """Both sizes are None if they are not known. `on_end` is told how long each request waited."""
        self._free_slots = slots or math.inf
        self._cache_tokens = cache_tokens
        self._on_end = on_end
        self._runs: set[RequestProgress] = set()
        self._sent: dict[RequestProgress, None] = {}  # in the engine's queue, in order
        self._tokens_per_character = 1 / CHARACTERS_PER_TOKEN
        self._tokens_per_second = USUAL_TOKENS_PER_SECOND
        self.running = 0

    @property
    def waiting(self) -> int:
        return len(self._runs) - self.running

    @property
    def oldest_arrival(self) -> float:
        """When the oldest open request arrived; infinity if there is none. Another thread may ask."""
        return min((run.arrived for run in self._runs.copy()), default=math.inf)

    @property
    def cache_use(self) -> float:
        """From 0 to 1. A prefix that several requests share counts for each."""
        return min(1, sum(map(self._held, self._runs)) / self._cache_tokens) if self._cache_tokens else 0

    def add(self, run: RequestProgress) -> None:
        """A request has arrived."""
        self._runs.add(run)

    def remove(self, run: RequestProgress) -> None:
        """A request has ended."""
        self._on_end((run.started or time.monotonic()) - run.arrived)
        self._runs.remove(run)
        self._sent.pop(run, None)
        if run.started is not None:
            self._set_start(run, None)
        self._start_next()

    def send(self, run: RequestProgress) -> None:
        """The gateway has handed it to the engine."""
        if run.started is None:
            self._sent[run] = None
            self._start_next()

    def note_tokens(self, run: RequestProgress, tokens: int) -> None:
        """Count streamed tokens. If a waiting request gets some, it has overtaken one that we took to run."""
        run.written = (run.written or 0) + tokens
        if run in self._sent:
            del self._sent[run]
            if overtaken := next((each for each in self._runs if each.started and not each.written), None):
                self._set_start(overtaken, None)
                self._sent = {overtaken: None} | self._sent
            self._set_start(run, time.monotonic())

    def learn(self, run: RequestProgress, usage: Usage) -> None:
        """The engine's counts for a finished request improve the estimates for the next."""
        if run.characters >= FEWEST_TELLING_CHARACTERS and usage.prompt:
            ratio = usage.prompt / run.characters
            self._tokens_per_character += NEWEST_WEIGHT * (ratio - self._tokens_per_character)
        if run.started and usage.generated:
            speed = usage.generated / run.sequences / max(time.monotonic() - run.started, 1e-3)
            self._tokens_per_second += NEWEST_WEIGHT * (speed - self._tokens_per_second)

    def _start_next(self) -> None:
        while self._sent and self._free_slots > 0:
            run = next(iter(self._sent))
            del self._sent[run]
            self._set_start(run, time.monotonic())

    def _set_start(self, run: RequestProgress, started: float | None) -> None:
        run.started = started
        change = -1 if started is None else 1
        self.running += change
        self._free_slots -= change * run.sequences

    def _held(self, run: RequestProgress) -> float:
        return sum(self.estimate(run))

    def estimate(self, run: RequestProgress) -> tuple[float, float]:
        """The tokens of a running request so far: in its prompt, and written."""
        if run.started is None:
            return 0, 0
        prompt = run.prompt_tokens or run.characters * self._tokens_per_character
        if run.written is not None:
            return prompt, run.written
        by_time = (time.monotonic() - run.started) * self._tokens_per_second
        return prompt, run.sequences * min(by_time, run.most_written)
