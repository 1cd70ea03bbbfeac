"""Finds the fastest candidate, on a machine whose speed drifts.

A champion meets each candidate that differs from it in one setting. The two take turns, and only the ratios
of their speeds count. The champion stays unless the other's lead is beyond the noise of those ratios.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Generic, Literal, Protocol, TypeVar

LEAST_LEAD = 1.03  # A smaller one is not worth a change, however sure.
FEWEST_ROUNDS = 2
ROUNDS_AT_A_TIME = 4  # Then the other candidates get their turn.
MOST_ROUNDS = 16
LEAST_NOISE = 0.015  # A few rounds may agree by chance.
# Student's t at 99.5%, one-sided, by the number of rounds. Each duel looks at its result several times.
T_VALUES = {2: 63.7, 3: 9.92, 4: 5.84, 5: 4.6, 6: 4.03, 7: 3.71, 8: 3.5, 10: 3.25, 12: 3.11}
SURELY_BEHIND = 2  # in standard errors; a wrong loss costs less than a wrong win
FAR_BEHIND = 0.85  # Such a setting is not tried again beside a new champion.
HOPELESS = 0.4  # One round is enough to lose by so much.
# Where two engines do not fit together, they take turns at starting. Drift then hits each one differently.
ROUNDS_IN_A_START = 2
LEADS_BEYOND_DRIFT = {2: 1.6, 3: 1.35}  # by the number of starts
MOST_STARTS = 4

C = TypeVar("C", bound=Hashable)


class OutOfTime(Exception):
    pass


class Unusable(Exception):
    """A candidate crashed, did not start or did not answer."""

    def __init__(self, candidate: object, why: str) -> None:
        super().__init__(why)
        self.candidate = candidate


class Arena(Protocol[C]):
    """What the search needs of the machine. `measure` and `objection` may raise OutOfTime or Unusable."""

    @property
    def weights(self) -> Mapping[str, float]:
        """The workloads, each with its share of the score."""

    def moves(self, champion: C) -> Iterable[tuple[str, C]]:
        """The candidates next to it, most promising first, each with the name of the change."""

    def fit_together(self, champion: C, challenger: C) -> bool: ...

    def measure(self, candidate: C, workload: str, round_number: int) -> float:
        """Tokens a second. A round's requests are the same for every candidate."""

    def needed_lead(self, champion: C, challenger: C) -> float:
        """The ratio of speeds from which the challenger is the better one. It may be 0, or infinite."""

    def objection(self, champion: C, challenger: C) -> str | None:
        """What is wrong with the challenger's answers, if anything."""

    def rest(self, candidate: C, for_good: bool) -> None:
        """Its duel is over."""


@dataclass(eq=False)
class Duel(Generic[C]):
    move: str
    champion: C
    challenger: C
    log_ratios: list[float] = field(default_factory=list)
    verdict: Literal["open", "won", "lost", "failed"] = "open"  # for the challenger
    why: str = ""  # it failed

    @property
    def lead(self) -> float | None:
        return math.exp(fmean(self.log_ratios)) if self.log_ratios else None

    @property
    def is_surely_slower(self) -> bool:
        """Whether the champion's lead is beyond the noise. A single start loses by less than that."""
        needed = LEAST_LEAD if len(self.log_ratios) > 1 else LEADS_BEYOND_DRIFT[2]
        return self.verdict == "lost" and (self.lead or 1) * needed < 1


class Search(Generic[C]):
    def __init__(self, arena: Arena[C], start: C) -> None:
        self.duels: list[Duel[C]] = []
        self.champions = [start]  # each beat the one before
        self.is_complete = False
        self._arena = arena
        self._rounds = 0
        self._last_start: dict[C, float] = {}  # its score in the latest turn of its own

    @property
    def champion(self) -> C:
        return self.champions[-1]

    def run(self) -> None:
        """Search until nothing is left to try, or time is up. Raises Unusable if the first candidate is."""
        try:
            while duel := self._next_duel():
                self._hold(duel)
        except OutOfTime:
            return
        self.is_complete = True

    def untried(self) -> list[str]:
        tried = {duel.move for duel in self.duels if duel.log_ratios or duel.verdict != "open"}
        moves = self._arena.moves(self.champion)
        return [move for move, candidate in moves if move not in tried and candidate not in self.champions]

    def _next_duel(self) -> Duel[C] | None:
        """New moves first; then open duels that promise a win; then all others that might still be won."""
        failed = {duel.challenger for duel in self.duels if duel.verdict == "failed"}
        current = [duel for duel in self.duels if duel.champion == self.champion]
        met = {*failed, *self.champions, *(duel.challenger for duel in current)}
        earlier = {duel.move: duel for duel in self.duels}
        again = []
        for move, candidate in self._arena.moves(self.champion):
            if candidate in met:
                continue
            if move not in earlier:
                self.duels.append(Duel(move, self.champion, candidate))
                return self.duels[-1]
            if earlier[move].verdict != "failed" and (earlier[move].lead or 1) > FAR_BEHIND:
                again.append(Duel(move, self.champion, candidate))
        still_open = [duel for duel in current if duel.verdict == "open"]
        best = max([*still_open, *again], key=lambda duel: earlier[duel.move].lead or 1, default=None)
        if best in again:
            self.duels.append(best)
        return best

    def _hold(self, duel: Duel[C]) -> None:
        try:
            if self._arena.fit_together(duel.champion, duel.challenger):
                self._side_by_side(duel)
            else:
                self._in_turns(duel)
            if duel.verdict == "won":
                duel.verdict = "open"  # until its answers are checked
                duel.why = self._arena.objection(duel.champion, duel.challenger) or ""
                duel.verdict = "failed" if duel.why else "won"
        except Unusable as error:
            if error.candidate == duel.champion:
                return self._depose(duel, error)
            duel.verdict = "failed"
            duel.why = str(error)
        if duel.verdict == "won":
            self.champions.append(duel.challenger)
            return self._arena.rest(duel.champion, for_good=False)
        return self._arena.rest(duel.challenger, for_good=duel.verdict != "open")

    def _depose(self, interrupted: Duel[C], error: Unusable) -> None:
        """The champion has failed, so the one before it is the best that works."""
        if len(self.champions) == 1:
            raise error
        self.duels.remove(interrupted)
        victory = next(
            duel for duel in self.duels if duel.challenger == self.champion and duel.verdict == "won"
        )
        victory.verdict = "failed"
        victory.why = str(error)
        self._arena.rest(interrupted.challenger, for_good=False)
        self._arena.rest(self.champions.pop(), for_good=True)

    def _side_by_side(self, duel: Duel[C]) -> None:
        for _ in range(ROUNDS_AT_A_TIME):
            self._rounds += 1
            pair = [duel.champion, duel.challenger]
            log_ratio = 0.0
            for position, (workload, weight) in enumerate(self._arena.weights.items()):
                order = pair if (self._rounds + position) % 2 else pair[::-1]
                speeds = {each: self._arena.measure(each, workload, self._rounds) for each in order}
                log_ratio += weight * math.log(speeds[duel.challenger] / speeds[duel.champion])
            duel.log_ratios.append(log_ratio)
            if max(duel.log_ratios) < math.log(HOPELESS) + min(0, self._log_needed(duel)):
                duel.verdict = "lost"
                return
            if len(duel.log_ratios) >= FEWEST_ROUNDS:
                self._judge_rounds(duel)
                is_behind = fmean(duel.log_ratios) < self._log_needed(duel) - math.log(LEAST_LEAD)
                if duel.verdict != "open" or is_behind:
                    return

    def _judge_rounds(self, duel: Duel[C]) -> None:
        count = len(duel.log_ratios)
        beyond_need = fmean(duel.log_ratios) - self._log_needed(duel)
        error = max(stdev(duel.log_ratios), LEAST_NOISE) / math.sqrt(count)
        t_value = T_VALUES[max(rounds for rounds in T_VALUES if rounds <= count)]
        if beyond_need >= 0 and beyond_need + math.log(LEAST_LEAD) > t_value * error:
            duel.verdict = "won"
        elif beyond_need + SURELY_BEHIND * error < 0 or count >= MOST_ROUNDS:
            is_sure = count > FEWEST_ROUNDS or beyond_need < math.log(FAR_BEHIND)
            duel.verdict = "lost" if is_sure else "open"

    def _in_turns(self, duel: Duel[C]) -> None:
        """The challenger's worst start must beat the champion's best, by more than either of them varies."""
        if duel.champion not in self._last_start:
            self._score_of_a_start(duel.champion)
        theirs = [self._last_start[duel.champion]]
        ours: list[float] = []
        for starts in range(2, MOST_STARTS + 1):
            if starts % 2:
                theirs.append(self._score_of_a_start(duel.champion))
            else:
                ours.append(self._score_of_a_start(duel.challenger))
            duel.log_ratios = [score - fmean(theirs) for score in ours]
            beyond_need = min(ours) - max(theirs) - self._log_needed(duel)
            if beyond_need < 0:
                break
            spread = max(max(scores) - min(scores) for scores in (ours, theirs))
            if beyond_need > max(spread, math.log(LEADS_BEYOND_DRIFT.get(starts, 1))):
                duel.verdict = "won"
                return
        duel.verdict = "lost"

    def _score_of_a_start(self, candidate: C) -> float:
        logs = [
            weight * math.log(self._arena.measure(candidate, workload, round_number))
            for round_number in range(ROUNDS_IN_A_START)
            for workload, weight in self._arena.weights.items()
        ]
        self._last_start[candidate] = sum(logs) / ROUNDS_IN_A_START
        return self._last_start[candidate]

    def _log_needed(self, duel: Duel[C]) -> float:
        needed = self._arena.needed_lead(duel.champion, duel.challenger)
        return math.log(needed) if needed else -math.inf
