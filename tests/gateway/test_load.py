"""The count of running and waiting requests, and of the cache that they hold."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.backend.api.request import RequestProgress
from launcher.gateway.load import Load


@given(st.integers(1, 3), st.lists(st.tuples(st.sampled_from(["send", "token", "end"]), st.integers(0, 5))))
def test_every_request_runs_or_waits_and_no_slot_is_idle_beside_a_queue(slots, steps):
    waits, open_runs, ended = [], {}, 0
    load = Load(slots, 100, waits.append)
    for action, number in steps:
        if action == "send" and number not in open_runs:
            open_runs[number] = RequestProgress(written=0)
            load.add(open_runs[number])
            load.send(open_runs[number])
        elif action == "token" and number in open_runs:
            load.note_tokens(open_runs[number], 1)
        elif action == "end" and number in open_runs:
            load.remove(open_runs.pop(number))
            ended += 1
        writing = sum(bool(run.written) for run in open_runs.values())
        assert load.running == max(writing, min(slots, len(open_runs)))
        assert (load.running + load.waiting, len(waits)) == (len(open_runs), ended)


def test_only_running_requests_hold_the_cache():
    load = Load(1, 1000, lambda waited: None)
    first, second = RequestProgress(prompt_tokens=200, written=0), RequestProgress(characters=2000)
    load.add(first)
    load.add(second)
    assert (load.waiting, load.cache_use) == (2, 0)
    load.send(first)
    load.send(second)
    load.note_tokens(first, 50)
    assert (load.waiting, load.cache_use) == (1, 0.25)
