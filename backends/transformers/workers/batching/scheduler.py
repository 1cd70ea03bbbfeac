"""Continuous batching: sequences join and leave between tokens, within a cache of a fixed size.

A finished sequence stays in the KV cache until its room is needed, so that others can reuse its prefix.
"""

import traceback
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

import torch

from launcher.workers.openai_api.sequence import Sequence, WaitingQueue

from ..sampler import extend
from ..sizes import STEP_TOKENS
from .prefixes import FEWEST_REUSED_TOKENS, IdlePrefixes, common_length

RESERVED_TOKENS = 16  # tokens kept for each running sequence when another is admitted
SLACK_SHARE = 8  # Idle sequences leave this share of the cache free, so that growing ones move few others.

new_sequence_id = count().__next__


@dataclass(frozen=True)
class Chunk:
    """The next tokens of one sequence."""

    sequence_id: int
    start: int
    tokens: list[int]
    rows: int = 1  # how many of its last tokens need their logits


class BatchingModel(Protocol):
    most_scored_tokens: int  # in one step, of the prompts that need logits for each token

    def forward(self, chunks: list[Chunk]) -> Any:
        """Adds the chunks to the cache, and returns the rows of logits that they need."""

    def release(self, sequence_id: int) -> None: ...


class ReusableCache(Protocol):
    def copy(self, source_id: int, sequence_id: int, length: int) -> None:
        """Starts a new sequence with the first tokens of another."""

    def cut(self, sequence_id: int, length: int) -> None:
        """Forgets all but its first tokens."""


@dataclass(eq=False)
class _Running:
    sequence: Sequence
    sequence_id: int = field(default_factory=new_sequence_id)
    cached: int = 0
    awaited: "tuple[_Running, int] | None" = None  # who is computing its first tokens, and how many
    is_finite: bool = True

    @property
    def uncached(self) -> int:
        return len(self.sequence.tokens) - self.cached

    @property
    def is_sound(self) -> bool:
        return self.is_finite and not self.sequence.failed


class Scheduler:
    def __init__(
        self,
        model: BatchingModel,
        capacity: int,
        concurrency: int,
        cache: ReusableCache | None = None,
        step_tokens: int = STEP_TOKENS,
    ) -> None:
        self._model = model
        self._capacity = capacity
        self._concurrency = concurrency
        self._cache = cache
        self._step_tokens = step_tokens
        self._running: list[_Running] = []
        self.idle = IdlePrefixes(cache.cut if cache else lambda sequence_id, _: model.release(sequence_id))

    def run(self, queue: WaitingQueue) -> None:
        while True:
            self.advance(queue)

    def advance(self, queue: WaitingQueue) -> None:
        self._admit(queue)
        self._preempt(queue)
        try:
            for running in self._running:
                if self._cache and not running.cached and not self._is_waiting(running):
                    self._reuse(running, self._cache)
            self.idle.shrink_to(self._idle_room)
            self._step()
        except torch.cuda.OutOfMemoryError as error:  # Any other error may have left the device unusable.
            traceback.print_exc()
            self.idle.shrink_to(0)  # They may have been half moved.
            for running in self._running:
                running.sequence.fail(str(error))
        for running in list(self._running):
            if running.sequence.ended:
                self._evict(running)
            elif running.sequence.is_unread:  # It goes on once its client reads again.
                queue.put_back(running.sequence)
                self._evict(running)

    @property
    def _free(self) -> int:
        """The slots that no running sequence needs. Idle sequences count as free: they can be evicted."""
        return self._capacity - sum(len(running.sequence.tokens) for running in self._running)

    @property
    def _idle_room(self) -> int:
        return self._free - self._capacity // SLACK_SHARE

    def _admit(self, queue: WaitingQueue) -> None:
        while len(self._running) < self._concurrency and (sequence := queue.take(wait=not self._running)):
            if len(sequence.tokens) + RESERVED_TOKENS * len(self._running) > self._free:
                queue.put_back(sequence)
                return
            self._running.append(_Running(sequence))

    def _preempt(self, queue: WaitingQueue) -> None:
        """While the cache is full, evict the newest sequence. It is queued, and recomputed later."""
        while self._free < 0:
            queue.put_back(self._running[-1].sequence)
            self._evict(self._running[-1])

    def _evict(self, running: _Running) -> None:
        self._running.remove(running)
        if self._cache and running.is_sound:
            sequence = running.sequence
            self.idle.add(running.sequence_id, sequence.salted(sequence.tokens[: running.cached]))
        else:
            self._model.release(running.sequence_id)

    def _is_waiting(self, running: _Running) -> bool:
        if not running.awaited:
            return False
        leader, length = running.awaited
        return leader in self._running and leader.cached < length

    def _reuse(self, running: _Running, cache: ReusableCache) -> None:
        """Begin with the longest prefix that the cache holds, or wait for a longer one that is on its way."""
        running.awaited = None
        wanted = running.sequence.reusable
        length, source_id = self.idle.longest_match(wanted)
        is_idle = True
        sound = [other for other in self._running if other.is_sound]
        alike = [
            (other, common_length(wanted, other.sequence.salted(other.sequence.tokens))) for other in sound
        ]
        for other, common in alike:
            if min(common, other.cached) > length:
                length = min(common, other.cached)
                source_id = other.sequence_id
                is_idle = False
        earlier = self._running[: self._running.index(running)]  # So no two wait for each other.
        coming = [(other, common) for other, common in alike if other in earlier]
        longest = max(coming, key=lambda each: each[1], default=None)
        if longest and longest[1] >= length + FEWEST_REUSED_TOKENS:
            running.awaited = longest
        elif length >= FEWEST_REUSED_TOKENS:
            if is_idle and self.idle.take(source_id, length, self._idle_room):
                running.sequence_id = source_id
            else:
                self.idle.shrink_to(self._idle_room)
                cache.copy(source_id, running.sequence_id, length)
            running.cached = length

    def _step(self) -> None:
        # The shortest go first, so a long prompt slows the others but does not stop them.
        budget = max(self._step_tokens, len(self._running))
        scoring_budget = self._model.most_scored_tokens
        ready = [running for running in self._running if not running.awaited]
        batch = []
        for running in sorted(ready, key=lambda running: (running.uncached, running.cached)):
            is_scoring = running.sequence.is_scoring
            length = min(budget, scoring_budget) if is_scoring else budget
            if tokens := running.sequence.tokens[running.cached : running.cached + length]:
                rows = len(tokens) if is_scoring else 1
                batch.append((running, Chunk(running.sequence_id, running.cached, tokens, rows)))
                running.sequence.begin_at(running.cached)
                running.cached += len(tokens)
                budget -= len(tokens)
                scoring_budget -= rows * is_scoring
        logits = iter(self._model.forward([chunk for _, chunk in batch]))
        for running, chunk in batch:
            sequence = running.sequence
            for position in range(running.cached - chunk.rows + 1, running.cached + 1):
                row = next(logits)  # for the token at that position
                if position == sequence.known:
                    extend(sequence, row)
                else:  # A mask does not hide a NaN, so one spoils its whole chunk for others.
                    running.is_finite &= bool(row.max().isfinite())
