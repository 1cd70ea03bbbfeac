"""The search, on a made-up machine whose true speeds are known and whose timings drift and jump."""

import itertools
import math
import random

import pytest

from launcher.tuning.search import LEAST_LEAD, Duel, OutOfTime, Search, Unusable

THREADS = {1: 0.3, 2: 0.55, 4: 0.9, 6: 1.0, 8: 0.8}
BATCHES = {128: 0.85, 512: 0.92, 2048: 1.0}
POOR = (1, 128)


def true_speed(candidate):
    return THREADS[candidate[0]] * BATCHES[candidate[1]]


class NoisyMachine:
    weights = {"prose": 0.5, "edit": 0.25, "long prompt": 0.25}  # noqa: RUF012

    def __init__(self, seed, speed=true_speed, side_by_side=True, timings=math.inf, wrong=(), crashes=None):
        self.dice, self.speed, self.side_by_side = random.Random(seed), speed, side_by_side
        self.timings, self.wrong, self.crashes = timings, wrong, dict(crashes or {})
        self.level, self.running, self.dismissed = 1, None, set()

    def moves(self, champion):
        yield from ((f"threads {n}", (n, champion[1])) for n in THREADS if n != champion[0])
        yield from ((f"batch {n}", (champion[0], n)) for n in BATCHES if n != champion[1])

    def fit_together(self, *_):
        return self.side_by_side

    def measure(self, candidate, workload, round_number):
        self.timings -= 1
        if self.timings < 0:
            raise OutOfTime
        if candidate in self.crashes:  # after so many timings
            self.crashes[candidate] -= 1
            if self.crashes[candidate] < 0:
                raise Unusable(candidate, "it crashed")
        # The machine wanders by a quarter, and further while an engine starts. Now and then it stalls.
        has_started = not self.side_by_side and candidate != self.running
        self.running = candidate
        self.level = min(1, max(0.75, self.level + self.dice.gauss(0, 0.08 if has_started else 0.02)))
        stall = 0.7 if self.dice.random() < 0.02 else 1
        return 50 * self.speed(candidate) * self.level * stall * self.dice.lognormvariate(0, 0.03)

    def needed_lead(self, champion, challenger):
        return LEAST_LEAD

    def objection(self, champion, challenger):
        return "its answers differ" if challenger in self.wrong else None

    def rest(self, candidate, for_good):
        if for_good:
            self.dismissed.add(candidate)


def searched(machine, start=POOR):
    search = Search(machine, start)
    search.run()
    return search


def test_from_a_poor_setting_it_comes_within_five_percent_of_the_best():
    best = max(map(true_speed, itertools.product(THREADS, BATCHES)))
    found = [true_speed(searched(NoisyMachine(seed)).champion) for seed in range(200)]
    assert sum(speed >= 0.95 * best for speed in found) >= 190
    assert min(found) >= 0.8 * best


@pytest.mark.parametrize(("side_by_side", "most_wins"), [(True, 12), (False, 20)])
def test_noise_alone_seldom_makes_a_winner(side_by_side, most_wins):
    searches = [searched(NoisyMachine(seed, lambda _: 1, side_by_side)) for seed in range(200)]
    assert all(search.is_complete for search in searches)
    assert sum(search.champion != POOR for search in searches) <= most_wins  # in 1,200 duels


def test_engines_that_do_not_fit_together_still_show_a_clear_lead():
    found = [searched(NoisyMachine(seed, side_by_side=False)).champion for seed in range(50)]
    assert all(THREADS[threads] >= 0.8 for threads, _ in found)


def test_the_fastest_is_not_kept_if_its_answers_are_wrong():
    wrong = {(6, batch) for batch in BATCHES}
    search = searched(NoisyMachine(0, wrong=wrong))
    assert search.champion[0] == 4
    assert {duel.why for duel in search.duels if duel.verdict == "failed"} == {"its answers differ"}


@pytest.mark.parametrize("timings", [0, 15])
def test_a_crash_costs_only_that_candidate_even_after_it_has_won(timings):
    machine = NoisyMachine(0, crashes={(2, 128): timings})
    search = searched(machine)
    assert search.champion == (6, 2048)
    assert (2, 128) not in search.champions
    assert (2, 128) in machine.dismissed


def test_a_crash_of_the_first_candidate_ends_the_search():
    with pytest.raises(Unusable):
        searched(NoisyMachine(0, crashes={POOR: 2}))


def test_a_hopeless_challenger_gets_one_round():
    search = searched(NoisyMachine(0, lambda candidate: 1 if candidate == POOR else 0.2))
    assert {(duel.verdict, len(duel.log_ratios)) for duel in search.duels} == {("lost", 1)}


@pytest.mark.parametrize(("leads", "is_sure"), [([0.87], False), ([0.5], True), ([0.87] * 3, True)])
def test_one_slower_start_does_not_prove_the_champion_faster(leads, is_sure):
    duel = Duel("threads 2", POOR, (2, 128), list(map(math.log, leads)), "lost")
    assert duel.is_surely_slower == is_sure


def test_when_time_is_up_an_unproved_lead_is_not_taken():
    search = searched(NoisyMachine(0, timings=8))
    assert (search.champion, search.is_complete) == (POOR, False)
    assert search.duels[0].lead > 1.5
    assert search.untried() == ["threads 4", "threads 6", "threads 8", "batch 512", "batch 2048"]


@pytest.mark.parametrize(("needed", "expected"), [(math.inf, (6, 2048)), (0, (1, 2048))])
def test_the_preference_can_forbid_a_move_or_demand_it(needed, expected):
    machine = NoisyMachine(0)
    machine.moves = lambda _: [("precision", (1, 2048))]
    machine.needed_lead = lambda *_: needed
    search = searched(machine, start=(6, 2048))
    assert search.champion == expected
    assert len(search.duels[0].log_ratios) <= 2
