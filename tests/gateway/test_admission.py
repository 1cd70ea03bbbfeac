"""Admission by KV tokens."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.gateway.admission import KvAdmission


@pytest.mark.parametrize(
    ("body", "reply_tokens"),
    [
        ({"max_tokens": 10}, 74),
        ({"max_tokens": 10, "max_completion_tokens": 20}, 84),
        ({"max_tokens": 10, "n": 3}, 3 * 74),
        ({"max_tokens": 10, "prompt": ["a", "b"]}, 2 * 74),
        ({"max_tokens": 10, "prompt": [1, 2]}, 74),
        ({"max_tokens": True}, 64 + 256),
        ({"max_tokens": 10**6}, 4096 - 100),
    ],
)
def test_the_estimate(body, reply_tokens):
    assert KvAdmission(4096, concurrency=8).estimate(body, body_bytes=300) == 100 + reply_tokens


async def let_others_run(times=10):
    for _ in range(times):
        await asyncio.sleep(0)


@given(st.lists(st.tuples(st.integers(1, 100), st.integers(0, 3)), max_size=12))
def test_requests_never_overfill_the_cache_and_start_in_order(requests):
    admission, running, started = KvAdmission(100, 8), [], []

    async def request(number, tokens, steps):
        async with admission.reserve(tokens):
            running.append(tokens)
            started.append(number)
            assert sum(running) <= 100
            await let_others_run(steps)
            running.remove(tokens)

    async def everything():
        await asyncio.wait_for(asyncio.gather(*(request(n, *pair) for n, pair in enumerate(requests))), 60)

    asyncio.run(everything())
    assert started == list(range(len(requests)))


def test_a_client_that_leaves_frees_its_tokens_or_its_place():
    admission, started = KvAdmission(100, 8), []

    async def request(name, tokens):
        async with admission.reserve(tokens):
            started.append(name)
            await asyncio.Event().wait()

    async def everything():
        sizes = {"first": 60, "large": 100, "small": 40, "last": 60}
        tasks = {name: asyncio.create_task(request(name, tokens)) for name, tokens in sizes.items()}
        seen = []
        for leaving in ("large", "first", "last"):
            await let_others_run()
            seen.append(list(started))
            tasks[leaving].cancel()
        return seen

    assert asyncio.run(everything()) == [["first"], ["first", "small"], ["first", "small", "last"]]
