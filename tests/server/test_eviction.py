"""Which models load, and which leave for them."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from launcher.server.eviction import Resident, Waiter, schedule

CARD = Counter(gpu=16, cpu=16)


def resident(name, gpu=4, idle=None, **fields):
    return Resident(name, Counter(gpu=gpu), idle_seconds=idle, **{"load_seconds": 1, **fields})


def decide(residents, gpu, waited=0):
    made = schedule(residents, [Waiter("new", Counter(gpu=gpu), waited)], CARD)
    return "load" if made.loading else set(made.leaving)


FULL = [
    resident("recent", idle=5),
    resident("old", idle=50),
    resident("pinned", idle=999, is_pinned=True),
    resident("answering"),
    Resident("elsewhere", Counter(cpu=4), idle_seconds=500),
]


@pytest.mark.parametrize(("gpu", "leaving"), [(4, {"old"}), (5, {"old", "recent"}), (12, {"old", "recent"})])
def test_the_least_recently_used_leave_but_no_pinned_one_and_none_within_its_turn(gpu, leaving):
    assert decide(FULL, gpu) == leaving


def test_memory_decides_and_not_a_count():
    assert decide([resident(f"small-{n}", gpu=1, idle=9) for n in range(12)], gpu=4) == "load"


def test_a_small_model_stays_if_a_large_one_must_leave_anyway():
    assert decide([resident("small", gpu=1, idle=50), resident("large", gpu=12, idle=5)], gpu=10) == {"large"}


def test_a_busy_model_takes_no_new_requests_once_its_turn_is_over():
    busy = resident("busy", gpu=16, load_seconds=10)
    assert decide([replace(busy, ready_seconds=39)], gpu=4, waited=30) == set()
    assert decide([replace(busy, ready_seconds=41)], gpu=4, waited=30) == {"busy"}


def test_a_model_waits_for_its_next_request_only_if_its_client_is_another():
    just_answered = [resident("first", gpu=16, idle=0.2)]
    assert decide(just_answered, gpu=4, waited=0.1) == {"first"}
    assert decide(just_answered, gpu=4, waited=0.5) == set()
    assert decide([resident("first", gpu=16, idle=1.1)], gpu=4, waited=1.5) == {"first"}


def test_a_model_that_nobody_can_make_room_for_loads_as_it_is():
    assert decide([resident("pinned", gpu=14, is_pinned=True)], gpu=4) == "load"


def test_a_later_model_goes_first_only_if_it_takes_nothing_from_an_earlier_one():
    waiters = [
        Waiter("large", Counter(gpu=14)),
        Waiter("small", Counter(gpu=2)),
        Waiter("host", Counter(cpu=2)),
    ]
    assert schedule([resident("busy", gpu=8)], waiters, CARD).loading == {"host"}


@pytest.mark.parametrize("seed", range(12))
def test_clients_that_never_pause_are_all_served_within_the_budget_and_with_few_loads(seed):
    """In steps of a tenth of a second. Each model has one client, a load takes 1 s, and a reply up to 2 s."""
    dice = random.Random(seed)
    sizes = {f"model-{n}": dice.randint(1, 16) for n in range(dice.randint(2, 5))}
    waiting = dict.fromkeys(sizes, 0)  # since when
    ready, busy_until = {}, {}
    loads = longest_wait = 0
    steps = 1200
    for now in range(steps):
        residents = [
            resident(
                name,
                sizes[name],
                None if busy_until[name] > now else 0,
                ready_seconds=max(0, now - since) / 10,
            )
            for name, since in ready.items()
        ]
        waiters = [
            Waiter(name, Counter(gpu=sizes[name]), (now - since + 1) / 10) for name, since in waiting.items()
        ]
        made = schedule(residents, waiters, CARD)
        for name in [name for name in ready if busy_until[name] <= now]:
            if name in made.leaving:
                del ready[name]
                waiting[name] = now
            else:
                busy_until[name] = now + dice.randint(1, 20)
        for name in sorted(made.loading):
            del waiting[name]
            ready[name] = now + 10
            busy_until[name] = now + 10 + dice.randint(1, 20)
            loads += 1
        assert sum(sizes[name] for name in ready) <= CARD["gpu"]
        longest_wait = max([longest_wait, *(now - since for since in waiting.values())])
    load_turn_and_reply = 10 + 40 + 20 + 2
    assert longest_wait <= load_turn_and_reply * (len(sizes) - 1)
    assert loads <= len(sizes) * (1 + steps / 50)
