"""How many threads the transformers worker uses, on a simulated machine."""

import os
from collections import Counter

import pytest
from launcher.backends.transformers.workers.threads import SPIN_COUNT, ThreadCount, shorten_spinning

STEP = 0.04


class Machine:
    def __init__(self, cores):
        self.cores = self.threads = cores
        self.now = self.waited = 0
        self.count = ThreadCount(cores, self.use, lambda: {1: self.waited}, lambda: self.now)

    def use(self, threads):
        self.threads = threads

    def run(self, seconds, busy=0, noise=0.1):
        """The share of the steps that had each number of threads."""
        used, steps = Counter(), round(seconds / STEP)
        for _ in range(steps):
            self.count.before_step()
            used[self.threads] += 1
            self.now += STEP
            self.waited += STEP * (noise + max(0, self.threads + busy - self.cores) / 2)
            self.count.after_step()
        return {threads: count / steps for threads, count in used.items()}


@pytest.mark.parametrize(
    ("cores", "busy", "left"), [(2, 0, 2), (2, 1, 1), (2, 9, 1), (16, 1, 15), (16, 6, 10)]
)
def test_the_threads_settle_on_the_free_cores(cores, busy, left):
    assert Machine(cores).run(60, busy)[left] > 0.9


@pytest.mark.parametrize(("busy_seconds", "back_within"), [(0.2, 0.6), (60, 8)])
def test_all_threads_come_back_and_sooner_after_a_short_disturbance(busy_seconds, back_within):
    machine = Machine(4)
    machine.run(60, busy=2)
    machine.run(10)
    assert 3 in machine.run(busy_seconds, busy=1)
    machine.run(back_within)
    assert machine.run(5) == {4: 1}


@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, str(SPIN_COUNT)), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_the_users_own_way_of_waiting_wins(monkeypatch, own, spins):
    monkeypatch.setattr(os, "environ", dict(own))
    shorten_spinning()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
