"""Chooses which models load, and which leave for them. Pure: the ledger says who is there, and acts on it.

Models load in the order in which they were asked for. Idle models leave first, least recently used first.
Two rules keep clients that alternate from spending all the time on loads. Both go by what a load costs.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from launcher.planning.fit.shares import Amounts

# A busy model takes new requests for a turn. After that, a model that waits goes before them.
LOADS_IN_A_TURN = 4
SHORTEST_TURN = 3  # seconds
# Within its turn, it waits for its client's next request for as long as a load takes.
LONGEST_GRACE = 10  # seconds


@dataclass(frozen=True)
class Resident:
    """A model that holds memory."""

    name: str
    memory: Amounts
    is_pinned: bool = False
    idle_seconds: float | None = None  # None while it loads or answers; infinite while its engine ends
    load_seconds: float = 0  # what its load took
    ready_seconds: float = 0  # since then

    @property
    def turn_left(self) -> float:
        return max(SHORTEST_TURN, LOADS_IN_A_TURN * self.load_seconds) - self.ready_seconds

    def is_unused(self, waited_seconds: float) -> bool:
        """Whether it is idle, and expects no request soon. Another model has waited this long."""
        if self.idle_seconds is None:
            return False
        # A request that came after the last answer may be from the same client, which then sends no other.
        has_another_client = waited_seconds > self.idle_seconds
        return not has_another_client or self.idle_seconds > min(self.load_seconds, LONGEST_GRACE)


@dataclass(frozen=True)
class Waiter:
    """A model that waits for memory."""

    name: str
    memory: Amounts
    waited_seconds: float = 0


@dataclass(frozen=True)
class Schedule:
    loading: frozenset[str]  # may load now
    leaving: frozenset[str]  # take no new requests, and are unloaded once they have answered the others


def schedule(residents: Sequence[Resident], waiters: Iterable[Waiter], budget: Amounts) -> Schedule:
    """Decide for the waiters, which come oldest first. One that nobody can make room for loads as it is."""
    loading: set[str] = set()
    leaving: set[str] = set()
    staying = [resident for resident in residents if not resident.is_pinned]
    taken = _total(residents)
    movable = _total(staying)  # which pinned models do not hold
    promised: Amounts = Counter()  # by the models that were chosen for earlier waiters
    for waiter in waiters:
        taken += waiter.memory
        missing = Counter({pool: taken[pool] - budget[pool] for pool in waiter.memory}) & movable
        movable += waiter.memory
        if not missing:
            loading.add(waiter.name)
        for resident in _choose(staying, missing - promised, waiter):
            staying.remove(resident)
            promised += resident.memory
            if resident.is_unused(waiter.waited_seconds) or resident.turn_left <= 0:
                leaving.add(resident.name)
    return Schedule(frozenset(loading), frozenset(leaving))


def _choose(residents: Iterable[Resident], missing: Amounts, waiter: Waiter) -> list[Resident]:
    """The models that make up what is missing: unused ones first, then those whose turn ends first."""

    def order(resident: Resident) -> tuple[bool, float]:
        if resident.is_unused(waiter.waited_seconds):
            return False, -(resident.idle_seconds or 0)
        return True, resident.turn_left

    chosen: list[Resident] = []
    for resident in sorted(residents, key=order):
        if (missing - _total(chosen)) & resident.memory:
            chosen.append(resident)
    for resident in reversed(chosen.copy()):  # A small one may stay, if a large one must leave anyway.
        others = [other for other in chosen if other is not resident]
        if not (missing - _total(others)) & resident.memory:
            chosen = others
    return chosen


def _total(residents: Iterable[Resident]) -> Amounts:
    return sum((resident.memory for resident in residents), Counter[str]())
