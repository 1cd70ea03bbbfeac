"""The inputs that wait to be embedded or scored, and the batches that are made of them across requests."""

import threading
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import islice
from operator import attrgetter

from .parameters import ApiError

PADDING_SHARE = 1 / 32  # of a full batch: more padding than this costs more than another forward pass

by_length = attrgetter("length")


@dataclass(eq=False)
class Input:
    tokens: "array[int]"
    segments: "array[int] | None" = None  # for each token, which text of a pair it is from
    unpooled: int = 0  # the tokens at the start that are left out of the pooling
    result: bytes = b""  # float32 values

    @property
    def length(self) -> int:
        return len(self.tokens)


class Submission:
    """One request's inputs. The engine's thread fills in their results; the request's thread waits."""

    def __init__(self, inputs: list[Input]) -> None:
        self.inputs = inputs
        self.waiting = sorted(inputs, key=by_length)
        self.ended = threading.Event()  # finished, failed, or abandoned by its client
        self.error: ApiError | None = None
        self._unfinished = len(inputs)

    def finish(self, input: Input, result: bytes) -> None:
        input.result = result
        self._unfinished -= 1
        if not self._unfinished:
            self.ended.set()

    def fail(self, message: str) -> None:
        self.error = ApiError(message, status=500)
        self.ended.set()


Batch = list[tuple[Submission, Input]]  # longest first


class BatchQueue:
    """Requests take turns to lead a batch, so a search's one query does not wait for a whole index."""

    def __init__(self, batch_tokens: int, concurrency: int) -> None:
        self._batch_tokens, self._concurrency = batch_tokens, concurrency
        self._submissions: deque[Submission] = deque()
        self._changed = threading.Condition()

    def submit(self, submission: Submission) -> None:
        with self._changed:
            self._submissions.append(submission)
            self._changed.notify()

    def take(self) -> Batch:
        """The leader's longest input, and those of any request that are nearest to it in length."""
        with self._changed:
            self._changed.wait_for(self._drop_ended)
            active = list(islice(self._submissions, self._concurrency))
            width = active[0].waiting[-1].length
            candidates = merge(*(_up_to(width, each) for each in active), key=lambda pair: -pair[1].length)
            batch, padding = Batch(), 0
            for submission, input in islice(candidates, max(1, self._batch_tokens // width)):
                padding += width - input.length
                if padding > PADDING_SHARE * self._batch_tokens:
                    break
                batch.append((submission, input))
            for submission, _ in batch:
                del submission.waiting[bisect_right(submission.waiting, width, key=by_length) - 1]
            self._submissions.rotate(-1)
            return batch

    def _drop_ended(self) -> bool:
        """Drop the submissions that need no more work, and say whether any are left."""
        self._submissions = deque(s for s in self._submissions if s.waiting and not s.ended.is_set())
        return bool(self._submissions)


def _up_to(width: int, submission: Submission) -> Iterator[tuple[Submission, Input]]:
    for position in reversed(range(bisect_right(submission.waiting, width, key=by_length))):
        yield submission, submission.waiting[position]
