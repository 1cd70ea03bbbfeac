"""Admission by KV tokens."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st
from launcher.backends.llamacpp.admission import Claim, KvAdmission

claims = st.integers(1, 100).flatmap(
    lambda most: st.builds(Claim, st.just(most), st.none() | st.integers(1, most))
)


async def let_others_run(times=10):
    for _ in range(times):
        await asyncio.sleep(0)


@given(st.lists(st.tuples(claims, st.integers(0, 3)), max_size=12))
def test_only_requests_that_can_recover_overfill_the_cache_and_all_get_their_turn(requests):
    admission, running, started = KvAdmission(100), [], []

    async def request(number, claim, steps):
        async with admission.reserve(claim):
            running.append(claim)
            started.append(number)
            can_recover = all(each.expected for each in running)
            assert sum(each.expected if can_recover else each.most for each in running) <= 100
            await let_others_run(steps)
            running.remove(claim)

    async def everything():
        await asyncio.wait_for(asyncio.gather(*(request(n, *pair) for n, pair in enumerate(requests))), 60)

    asyncio.run(everything())
    assert sorted(started) == list(range(len(requests)))


def test_a_client_that_leaves_frees_its_tokens_or_its_place():
    admission, started = KvAdmission(100), []

    async def request(name, tokens):
        async with admission.reserve(Claim(tokens)):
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
