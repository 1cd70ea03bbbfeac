"""Times the replies that show what one client gets: those that had the engine to themselves."""

import time
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

from launcher.backend.api import Request, Usage
from launcher.backend.api.request import CHARACTERS_PER_TOKEN

FEWEST_TOKENS = 24
SHORT_PROMPT = 64  # in tokens; most of it is the chat template
LONGEST_CONTEXT = 4096  # in tokens; attention over more slows a reply
MOST_READS = 1024  # that are timed, of one stream
LONGEST_USUAL_BURST = 8  # tokens from one step; more come only where speculation copies text
MOST_COPIED_SHARE = 0.1
REPLIES_KEPT = 64


@dataclass(frozen=True)
class LoneReply:
    started: float
    tokens_per_second: float


@dataclass
class _Timing:
    started: float
    reads: list[tuple[float, int]] = field(default_factory=list)  # of a stream: when, and how many tokens


class LoneReplies:
    """Written by the gateway's thread. The supervisor's takes from `finished`."""

    def __init__(self) -> None:
        self.finished = deque[LoneReply](maxlen=REPLIES_KEPT)
        self._open = 0
        self._timing: _Timing | None = None  # None once a second request has come

    def begin(self) -> None:
        self._open += 1
        self._timing = _Timing(time.monotonic()) if self._open == 1 else None

    def end(self) -> None:
        self._open -= 1
        self._timing = None

    def note_tokens(self, now: float, tokens: int) -> None:
        if self._timing and len(self._timing.reads) < MOST_READS:
            self._timing.reads.append((now, tokens))

    def note_success(self, request: Request, usage: Usage) -> None:
        timing = self._timing
        is_plain = request.choices == 1 and not (request.is_constrained or request.fields.get("logprobs"))
        prompt = usage.prompt or request.characters // CHARACTERS_PER_TOKEN
        if not timing or not is_plain or request.media_parts or prompt > LONGEST_CONTEXT:
            return
        now = time.monotonic()
        speed = _of_stream(timing.reads) if request.streams else _of_whole(usage, now - timing.started)
        if speed:
            self.finished.append(LoneReply(timing.started, speed))


def _of_whole(usage: Usage, seconds: float) -> float | None:
    """Only a short prompt takes little of the time, and has little to copy from."""
    is_short = usage.prompt <= max(usage.generated, SHORT_PROMPT)
    if not is_short or usage.generated < max(FEWEST_TOKENS, usage.prompt - usage.cached):
        return None
    return usage.generated / seconds


def _of_stream(reads: list[tuple[float, int]]) -> float | None:
    """From the first token on, without the last read, whose chunks only end the reply."""
    reads = reads[1:-1]  # The first may be sent before the prompt is read.
    tokens = sum(count for _, count in reads[1:])
    if tokens < FEWEST_TOKENS:
        return None
    seconds = reads[-1][0] - reads[0][0]
    bursts = [0]  # the tokens of each step
    for (before, _), (now, count) in pairwise(reads):
        if now - before > seconds / tokens / 2:
            bursts.append(0)
        bursts[-1] += count
    copied = sum(burst for burst in bursts if burst > LONGEST_USUAL_BURST)
    return tokens / seconds if copied <= MOST_COPIED_SHARE * tokens else None
