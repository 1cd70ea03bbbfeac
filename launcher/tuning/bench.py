"""Times and checks candidates on real engines, for the search."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from launcher.backend.api.request import Json
from launcher.errors import usage_error
from launcher.planning.measured import FEWEST_SAMPLES
from launcher.planning.preference import lead_worth_fewer_bits, serves_many
from launcher.planning.tuned import gives_up_room
from launcher.process.other_load import OtherLoad
from launcher.report import Reporter, Stage
from launcher.tuning import answers, workloads
from launcher.tuning.candidates import Candidate, Candidates
from launcher.tuning.client import Refused, Timing
from launcher.tuning.copies import PreparedCopies
from launcher.tuning.engines import Engines
from launcher.tuning.own_requests import OwnRequest
from launcher.tuning.search import LEAST_LEAD, Unusable
from launcher.tuning.workloads import PROSE, Sizes, Workload
from launcher.units import GIB

LONGEST_REQUEST = 0.2  # of the budget; a challenger that needs more has hung, or is hopeless
MOST_CLIENTS = 32
MOST_OWN_REQUESTS = 32
SCREENING = 0.08  # of the budget, in which the user's requests are tried
FIRST_MOVES = 4
QUICK_TO_CONVERT = 2 * GIB
SIZING_REPLY = 12
SIZING_PROMPT = 120


class Bench:
    """The search's `Arena`."""

    def __init__(
        self,
        candidates: Candidates,
        engines: Engines,
        copies: PreparedCopies,
        own: Sequence[OwnRequest],
        budget: float,
        reporter: Reporter,
        stage: Stage,
    ) -> None:
        self.workloads: dict[str, Workload] = {}
        self.timings = 0
        self.disturbed = 0  # of those, by other programs
        self._candidates = candidates
        self._first = candidates.first
        self._engines = engines
        self._copies = copies
        self._own = own
        self._budget = budget
        self._reporter = reporter
        self._stage = stage
        self._others = OtherLoad(())
        self._in_play = [self._first]  # those whose prepared copies may be needed again

    def begin(self) -> None:
        """Start the first candidate, and size the workloads by its speed."""
        self._run(self._first)
        self._is_doubtful = bool(self._engines.doubt(self._first))
        for round_number in range(1, FEWEST_SAMPLES):  # It may have no challenger.
            self.measure(self._first, PROSE, -1 - round_number)

    @property
    def weights(self) -> Mapping[str, float]:
        return {name: workload.weight for name, workload in self.workloads.items()}

    def moves(self, champion: Candidate) -> list[tuple[str, Candidate]]:
        """A precision that cannot win only adds a row, so it waits: to the end, if it converts slowly."""
        moves = self._candidates.next_to(champion)
        shown = [move for move in moves if self._is_only_shown(champion, move[1])]
        others = [move for move in moves if move not in shown]
        early = 2 if champion.plan.model.weights.stored_bytes < QUICK_TO_CONVERT else 0
        return [*others[:FIRST_MOVES], *shown[:early], *others[FIRST_MOVES:], *shown[early:]]

    def fit_together(self, champion: Candidate, challenger: Candidate) -> bool:
        return self._engines.fit_together([champion, challenger])

    def measure(self, candidate: Candidate, workload: str, round_number: int) -> float:
        self._run(candidate)
        work = self.workloads[workload]
        bodies = work.bodies(round_number, self._engines.seed(candidate, workload, round_number))
        self._others.was_busy()
        speed = work.speed(self._ask(candidate, bodies, work.at_once))
        self.timings += 1
        self.disturbed += self._others.was_busy()
        candidate.speeds[workload].append(speed)
        return speed

    def needed_lead(self, champion: Candidate, challenger: Candidate) -> float:
        if gives_up_room(challenger.plan, self._first.plan):
            return math.inf
        ours = challenger.plan
        theirs = champion.plan
        if ours.bits < theirs.bits:
            return lead_worth_fewer_bits(theirs, champion.speed(PROSE) or 0, ours.bits)
        if ours.bits > theirs.bits:  # More bits win wherever fewer would not have, though they are slower.
            return 1 / lead_worth_fewer_bits(ours, challenger.speed(PROSE) or 0, theirs.bits)
        return LEAST_LEAD

    def objection(self, champion: Candidate, challenger: Candidate) -> str | None:
        for candidate in (challenger, champion):
            if candidate.copied_share is None:
                self._run(candidate)
                self._note_answers(candidate)
        return answers.objection(champion, challenger)

    def rest(self, candidate: Candidate, for_good: bool) -> None:
        self._engines.stop(candidate)
        if for_good:
            self._in_play = [other for other in self._in_play if other is not candidate]
            self._copies.remove([candidate], keeping=self._in_play)

    def _is_only_shown(self, champion: Candidate, challenger: Candidate) -> bool:
        is_reference = challenger.fidelity > champion.fidelity
        return not is_reference and self.needed_lead(champion, challenger) == math.inf

    def _run(self, candidate: Candidate) -> None:
        self._stage.detail = candidate.differences(self._first) or "the plan"
        if candidate not in self._in_play:
            self._in_play.append(candidate)
        if self._engines.ensure_running(candidate, self._warm_up):
            self._others = OtherLoad(self._engines.processes())
            # A win takes only two rounds, and later plans need a third timing to state the winner's speed.
            if not candidate.speeds.get(PROSE):
                self.measure(candidate, PROSE, -1)

    def _warm_up(self, candidate: Candidate) -> None:
        if not self.workloads:
            self._choose_workloads()
        elif candidate is not self._first and self._engines.doubt(candidate) and not self._is_doubtful:
            raise Unusable(candidate, "it failed the sanity check")
        others = [other for other in self._in_play if other.top_tokens]
        is_new_kind = all(_kind(other) != _kind(candidate) for other in others)
        # Checking its answers warms it up too. A start of its own for that would cost more than this does.
        takes_turns = not self._engines.fit_together([self._first, candidate])
        if candidate.copied_share is None and (is_new_kind or takes_turns):
            self._note_answers(candidate)
        else:
            self._ask(candidate, workloads.long_prompts(self._sizes.prompt, 0, "Warm-up."))
        for name, work in self.workloads.items():
            if work.at_once:
                self._ask(candidate, work.bodies(0, self._engines.seed(candidate, name, 0)), at_once=True)

    def _note_answers(self, candidate: Candidate) -> None:
        ask = partial(self._ask, candidate)
        answers.note_top_tokens(candidate, self._sizes, ask)
        answers.note_copying(candidate, self._sizes, ask)

    def _choose_workloads(self) -> None:
        first = self._first
        setup = first.plan.setup
        self._ask(first, workloads.essays(1, 1, 0, ""))  # so that the next finds its prompt in the cache
        writing = self._ask(first, workloads.essays(SIZING_REPLY, 1, 0, ""))
        reading = self._ask(
            first, workloads.long_prompts(min(SIZING_PROMPT, setup.context // 3), 0, "Sizing.")
        )
        rates = (writing.written / writing.seconds, reading.read / reading.seconds)
        self._sizes = Sizes.suiting(*rates, setup.context, self._budget)
        clients = min(MOST_CLIENTS, setup.concurrency * setup.copies) if serves_many(first.plan.job) else 1
        self.workloads = workloads.choose_workloads(self._sizes, self._screened(), clients)

    def _screened(self) -> list[OwnRequest]:
        """As many of the user's requests as a short time allows, from all over the file, if they work."""
        until = self._engines.seconds_left - SCREENING * self._budget
        stride = math.ceil(len(self._own) / MOST_OWN_REQUESTS)
        spread = list(self._own[:: stride or 1])
        usable = []
        for request in [each for start in range(4) for each in spread[start::4]]:
            try:
                self._engines.send(self._first, [request.body("Trial.", 1)], False, math.inf)
                usable.append(request)
            except Refused as refusal:
                self._reporter.warn(
                    f"Leaving out {request.where}: it was refused ({refusal.without_message})."
                )
            if usable and self._engines.seconds_left < until:
                break
        if self._own and not usable:
            fix = "Send one of them to `serve MODEL`, whose answer says what is wrong."
            raise usage_error("The server refuses every request that was tried from the file.", fix)
        return usable

    def _ask(self, candidate: Candidate, bodies: list[Json], at_once: bool = False) -> Timing:
        limit = math.inf if candidate is self._first else LONGEST_REQUEST * self._budget
        try:
            return self._engines.send(candidate, bodies, at_once, limit)
        except Refused as refusal:
            raise Unusable(candidate, f"it refused a request ({refusal.without_message})") from None


def _kind(candidate: Candidate) -> tuple[str, str]:
    return candidate.plan.backend_name, candidate.precision
