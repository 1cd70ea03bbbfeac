"""Continuous batching: sequences join and leave between tokens, within a cache of a fixed size."""

import traceback
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

import torch

from ..openai_api.sequence import Sequence, WaitingQueue
from ..sizes import WORKER_STEP_TOKENS
from .sampler import extend

RESERVED_TOKENS = 16  # tokens kept for each running sequence when another is admitted

_sequence_ids = count()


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

    def release(self, sequence_id: int, failed: bool) -> None: ...


@dataclass
class _Running:
    sequence: Sequence
    sequence_id: int = field(default_factory=lambda: next(_sequence_ids))
    cached: int = 0

    @property
    def uncached(self) -> int:
        return len(self.sequence.tokens) - self.cached


class Scheduler:
    def __init__(self, model: BatchingModel, capacity: int, concurrency: int) -> None:
        self._model = model
        self._capacity = capacity
        self._concurrency = concurrency
        self._running: list[_Running] = []

    def run(self, queue: WaitingQueue) -> None:
        while True:
            self._admit(queue)
            self._preempt(queue)
            try:
                self._step()
            except torch.cuda.OutOfMemoryError as error:  # Any other error may have left the device unusable.
                traceback.print_exc()
                for running in self._running:
                    running.sequence.fail(str(error))
            for running in list(self._running):
                if running.sequence.ended:
                    self._evict(running)
                elif running.sequence.is_unread:  # It is recomputed once its client reads again.
                    queue.put_back(running.sequence)
                    self._evict(running)

    @property
    def _free(self) -> int:
        return self._capacity - sum(running.cached for running in self._running)

    def _admit(self, queue: WaitingQueue) -> None:
        while len(self._running) < self._concurrency and (sequence := queue.take(wait=not self._running)):
            promised = sum(running.uncached + RESERVED_TOKENS for running in self._running)
            if len(sequence.tokens) + promised > self._free:
                queue.put_back(sequence)
                return
            self._running.append(_Running(sequence))

    def _preempt(self, queue: WaitingQueue) -> None:
        """While the cache is full, evict the newest sequence. It is queued, and recomputed later."""
        while sum(running.uncached for running in self._running) > self._free:
            queue.put_back(self._running[-1].sequence)
            self._evict(self._running[-1])

    def _evict(self, running: _Running) -> None:
        self._running.remove(running)
        self._model.release(running.sequence_id, running.sequence.failed)

    def _step(self) -> None:
        # The shortest go first, so a long prompt slows the others but does not stop them.
        budget, scoring_budget = max(WORKER_STEP_TOKENS, len(self._running)), self._model.most_scored_tokens
        batch = []
        for running in sorted(self._running, key=lambda running: running.uncached):
            is_scoring = running.sequence.is_scoring
            length = min(budget, scoring_budget) if is_scoring else budget
            if tokens := running.sequence.tokens[running.cached : running.cached + length]:
                rows = len(tokens) if is_scoring else 1
                batch.append((running, Chunk(running.sequence_id, running.cached, tokens, rows)))
                running.cached += len(tokens)
                budget -= len(tokens)
                scoring_budget -= rows * is_scoring
        logits = iter(self._model.forward([chunk for _, chunk in batch]))
        for running, chunk in batch:
            sequence = running.sequence
            for position in range(running.cached - chunk.rows + 1, running.cached + 1):
                row = next(logits)  # for the token at that position
                if position == (sequence.scored if sequence.is_scoring else len(sequence.tokens)):
                    extend(sequence, row)
