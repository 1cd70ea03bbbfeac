"""Admits and preempts requests by their tokens, since llama-server fails them all if its KV cache overflows.

Most replies end long before their limit, so more are admitted than could all reach it. When the cache is
nearly full, the youngest is preempted. A protected request never is, so those must all fit at their limits.
"""

import asyncio
from bisect import insort
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count

LOOKAHEAD = 32  # waiting requests that may be passed by one which fits
_ARRIVALS = count()


@dataclass(eq=False)
class Claim:
    """One request's need for the cache. It keeps its place in the queue when the request goes again."""

    most: int  # the tokens that the request holds if its reply reaches its limit
    expected: int | None = None  # the fewer that are likely. None: all that run beside it must fit at `most`
    prompt: int = 0
    is_watched: bool = True  # False: its tokens cannot be followed, or the engine would not stop it in time
    is_protected: bool = False
    was_preempted: bool = False
    arrival: int = field(default_factory=lambda: next(_ARRIVALS))


@dataclass
class _Run:
    """A claim while it waits or runs."""

    preempt: Callable[[], object]
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    written: int = 0
    step: int | None = None  # when `written` was reported; None: it has not begun to write


class KvAdmission:
    def __init__(self, tokens: int, margin: int = 0) -> None:
        """`margin` is what a request may write unnoticed: before we hear of it, and after we stop it."""
        self._size = tokens
        self._margin = margin
        self._running: dict[Claim, _Run] = {}
        self._waiting: list[tuple[Claim, _Run]] = []  # oldest first
        self._step = 0  # The engine writes a token of every running request in each step.

    @asynccontextmanager
    async def reserve(
        self, claim: Claim, preempt: Callable[[], object] = lambda: None
    ) -> AsyncIterator[None]:
        """Wait for room. `preempt` is called if the request must stop, and its room is then gone."""
        run = _Run(preempt)
        insort(self._waiting, (claim, run), key=lambda entry: entry[0].arrival)
        try:
            self._admit()
            await run.admitted.wait()
            yield
        finally:
            if run.admitted.is_set():
                self._running.pop(claim, None)
            else:
                self._waiting.remove((claim, run))
            self._admit()

    def is_running(self, claim: Claim) -> bool:
        return claim in self._running

    def note_written(self, claim: Claim, written: int) -> None:
        """Record the length of a running request's reply, and preempt if the cache is nearly full."""
        run = self._running[claim]
        step = self._step if run.step is None else run.step + written - run.written
        has_advanced = step > self._step
        self._step = max(self._step, step)
        run.written = written
        run.step = self._step
        while has_advanced and self._is_nearly_full() and (victim := self._victim()):
            victim.was_preempted = True
            self._running.pop(victim).preempt()

    def protect(self, claim: Claim) -> bool:
        """Promise that a running request is never preempted, if the cache has room for that promise."""
        if not claim.is_protected:
            kept = [
                other
                for other in self._running
                if other is claim
                or other.is_protected
                or not other.is_watched
                or (other.was_preempted and other.arrival < claim.arrival)  # It would starve otherwise.
            ]
            claim.is_protected = len(kept) == 1 or self._fit_at_most(kept)
        return claim.is_protected

    def _admit(self) -> None:
        """Oldest first. One that waits for older ones may be passed, until only younger ones delay it."""
        place = 0
        while place < min(len(self._waiting), LOOKAHEAD):
            claim, run = self._waiting[place]
            if self._fits_beside(claim, list(self._running)):
                del self._waiting[place]
                self._running[claim] = run
                if not claim.is_watched:
                    run.step = self._step
                run.admitted.set()
            elif self._fits_beside(claim, [each for each in self._running if each.arrival < claim.arrival]):
                return
            else:
                place += 1

    def _fits_beside(self, claim: Claim, others: list[Claim]) -> bool:
        claims = [*others, claim]
        if not others or self._fit_at_most(claims):
            return True
        if any(each.expected is None for each in claims):
            return False
        kept = [each for each in claims if each.is_protected or not each.is_watched]
        is_a_risk = not claim.is_watched and any(each.is_protected for each in others)
        if is_a_risk and not self._fit_at_most(kept):
            return False
        needs = (max(each.expected or 0, self._holds(each, 2 * self._margin)) for each in claims)
        return sum(needs) <= self._size

    def _fit_at_most(self, claims: list[Claim]) -> bool:
        return sum(claim.most for claim in claims) <= self._size

    def _is_nearly_full(self) -> bool:
        return sum(self._holds(claim, self._margin) for claim in self._running) > self._size

    def _holds(self, claim: Claim, later_steps: int) -> int:
        """Its tokens after so many more steps. One that is silent has kept up with the rest."""
        run = self._running.get(claim)
        written = 0
        if run and run.step is not None:
            written = run.written + self._step - run.step
        return min(claim.most, claim.prompt + written + later_steps)

    def _victim(self) -> Claim | None:
        """The youngest that can be preempted. The oldest gives way only to a protected one."""
        claims = sorted(self._running, key=lambda claim: claim.arrival)
        if not any(claim.is_protected for claim in claims):
            del claims[0]
        return next(
            (claim for claim in reversed(claims) if claim.is_watched and not claim.is_protected), None
        )
