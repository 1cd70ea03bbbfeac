"""What a run of `serve tune` found, as rows for a table and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.planning.measured import knobs_of
from launcher.planning.preference import NOTICEABLY_FASTER
from launcher.planning.tuned import gives_up_room
from launcher.planning.tuning import Tuning
from launcher.tuning.answers import agreement
from launcher.tuning.candidates import Candidate
from launcher.tuning.search import Duel


@dataclass(frozen=True)
class Outcome:
    champions: Sequence[Candidate]  # the plan that it began with, and each that beat the one before
    duels: Sequence[Duel[Candidate]]
    workloads: Sequence[str]
    untried: Sequence[str]  # for lack of time
    is_interrupted: bool
    earlier: Candidate | None  # what a stored tuning chose, if not the plan that it began with
    is_disturbed: bool = False  # by other programs
    tuning: Tuning | None = None  # once it is stored
    seconds: float = 0

    @property
    def winner(self) -> Candidate:
        return self.champions[-1]

    @property
    def timed(self) -> list[Candidate]:
        return [candidate for candidate in self._rows() if candidate.speeds]

    @property
    def has_compared(self) -> bool:
        """False if the time ran out before the first duel had a result, or the earlier choice a verdict."""
        if self.earlier:
            return any(duel.challenger is self.earlier and duel.verdict != "open" for duel in self.duels)
        return len(self._rows()) > 1 or not self.untried

    @property
    def gain(self) -> float:
        """The winner's speed, as a multiple of the first plan's."""
        return math.prod(duel.lead or 1 for duel in self.duels if duel.verdict == "won")

    @property
    def reference(self) -> Candidate | None:
        """The best precision that answered."""
        answered = [candidate for candidate in self._rows() if candidate.top_tokens]
        return max(answered, key=lambda candidate: candidate.fidelity, default=None)

    @property
    def replaced_arguments(self) -> list[str]:
        """The knobs that the user set, and for which another value won."""
        chosen = self.winner.settings
        given = (knob for knob in knobs_of(self.champions[0].plan) if knob.is_given)
        return [knob.name for knob in given if chosen.get(knob.name) != knob.value]

    @property
    def proved_knobs(self) -> dict[str, str]:
        """The winner's knobs that beat the usual value or the user's. Later plans tell the user of those."""
        given = self.champions[0].choice.knobs
        beaten = {duel.move for duel in self.duels if duel.is_surely_slower}
        proved = {}
        for knob in knobs_of(self.winner.plan):
            usual = knob.choices[0]
            is_as_given = given.get(knob.name) == knob.value
            beat_the_usual = knob.value != usual and (not is_as_given or f"{knob.name} {usual}" in beaten)
            if beat_the_usual or knob.name in self.replaced_arguments:
                proved[knob.name] = knob.value
        return proved

    def to_json(self) -> dict[str, Any]:
        rows = self._rows()
        reference = self.reference
        return {
            "name": self.winner.plan.name,
            "prefer": self.winner.plan.job.preference,
            "seconds": round(self.seconds, 1),
            "interrupted": self.is_interrupted,
            "disturbed": self.is_disturbed,
            "workloads": list(self.workloads),
            "candidates": [self._row(candidate, rows) for candidate in rows],
            "winner": list(rows).index(self.winner),
            "gain": round(self.gain, 3),
            "reference": reference and list(rows).index(reference),
            "top_token_positions": len(reference.top_tokens or ()) if reference else 0,
            "untried": list(self.untried),
            "tuning": self.tuning and self.tuning.to_json(),
        }

    def _rows(self) -> dict[Candidate, Duel[Candidate] | None]:
        """Each candidate, with the latest duel in which it was the challenger."""
        held = (duel for duel in self.duels if duel.log_ratios or duel.verdict != "open")
        return {self.champions[0]: None} | {duel.challenger: duel for duel in held}

    def _row(self, candidate: Candidate, rows: dict[Candidate, Duel[Candidate] | None]) -> dict[str, Any]:
        duel = rows[candidate]
        reference = self.reference
        same = agreement(candidate, reference) if reference else None
        speeds = {name: candidate.speed(name) for name in self.workloads}
        return {
            "label": candidate.differences(self.champions[0]) or f"the plan: {_briefly(candidate)}",
            "settings": candidate.settings,
            "speeds": {name: speed and round(speed, 1) for name, speed in speeds.items()},
            "peak_memory": candidate.peak_bytes,
            "top_token_agreement": same and round(same, 3),
            "against": list(rows).index(duel.champion) if duel else None,
            "lead": duel and duel.lead and round(duel.lead, 3),
            "rounds": len(duel.log_ratios) if duel else 0,
            "verdict": duel.verdict if duel else "first",
            "why": _why(duel) if duel else "",
        }


def _why(duel: Duel[Candidate]) -> str:
    """Why it failed, or why its speed was not what decided."""
    ours = duel.challenger.plan
    theirs = duel.champion.plan
    if duel.verdict == "failed":
        return duel.why
    if loss := gives_up_room(ours, theirs):
        return f"it is only the reference: {loss}"
    preference = f"--prefer {ours.job.preference}"
    lead = duel.lead or 1
    if duel.verdict == "won" and lead < 1:
        return f"{preference} takes its bits over the other's speed"
    is_faster = ours.bits < theirs.bits and lead > NOTICEABLY_FASTER
    if duel.verdict == "lost" and is_faster and ours.job.preference != "speed":
        return f"{preference} keeps the bits; --prefer speed would give them up"
    return ""


def _briefly(candidate: Candidate) -> str:
    given = candidate.choice.describe_knobs()
    return ", ".join(filter(None, [candidate.plan.backend_name, candidate.precision, given]))
