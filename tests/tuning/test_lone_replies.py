"""Which replies of an ordinary server say how fast one client gets its tokens."""

from types import SimpleNamespace

import pytest

from launcher.backend.api import Request, Usage
from launcher.gateway import lone_replies
from launcher.server import speed_notes

STEADY = [(0.02, 1)] * 60  # the seconds since the read before, and the tokens in this one


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(lone_replies, "time", clock)
    monkeypatch.setattr(speed_notes, "time", clock)
    return clock


def reply(replies, clock, reads=STEADY, prompt=20, meanwhile=lambda: None, **fields):
    replies.begin()
    meanwhile()
    for seconds, tokens in reads:
        clock.now += seconds
        replies.note_tokens(clock.now, tokens)
    usage = Usage(prompt, sum(tokens for _, tokens in reads))
    replies.note_success(Request({"prompt": "Hello", **fields}), usage)
    replies.end()


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, [50]),
        ({"stream": True, "prompt": 2000, "reads": [(0, 1), (9, 1), *STEADY]}, [50]),
        ({"stream": True, "reads": [(0.03, 1), (0, 1), (0, 1)] * 100}, [100]),  # A draft's gain is real.
        ({"stream": True, "reads": [*STEADY, *[(0.05, 1), *[(0.0001, 1)] * 40] * 3]}, []),  # copied text
        ({"prompt": 200}, []),  # It may be an edit, and the prompt's time is not known.
        ({"reads": STEADY[:10], "prompt": 2}, []),
        ({"stream": True, "prompt": 20_000}, []),
        ({"n": 2}, []),
        ({"response_format": {"type": "json_object"}}, []),
    ],
)
def test_what_counts(clock, case, expected):
    replies = lone_replies.LoneReplies()
    reply(replies, clock, **case)
    assert [each.tokens_per_second for each in replies.finished] == pytest.approx(expected, rel=0.02)


def test_a_reply_that_ever_had_company_does_not_count(clock):
    replies = lone_replies.LoneReplies()
    reply(replies, clock, meanwhile=lambda: reply(replies, clock))
    assert not replies.finished
    reply(replies, clock)
    assert len(replies.finished) == 1


def test_nor_does_one_beside_a_busy_program(clock, monkeypatch):
    stored, replies = [], lone_replies.LoneReplies()
    monkeypatch.setattr(speed_notes, "remember_speeds", lambda _, samples: stored.extend(samples))
    plan = SimpleNamespace(setup=SimpleNamespace(device=SimpleNamespace(kind="cpu")))
    others = SimpleNamespace(was_busy=iter([True, False, False]).__next__)
    notes = speed_notes.SpeedNotes(plan, replies, others)
    for reads in ([(0.1, 1)] * 60, STEADY):
        reply(replies, clock, reads)
        notes.update()
    notes.close()
    assert stored == pytest.approx([50])
