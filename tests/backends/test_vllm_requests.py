"""What vLLM is sent. test_vllm_contracts.py checks the words of its refusals against both releases."""

import asyncio
from types import SimpleNamespace

import pytest
from launcher.backends.vllm.reply_end import LimitToContext

from launcher.backend.api import Delta, HttpError, Request, Usage

CONTEXT = 100


async def older_vllm(request):
    """It writes to its limit, and refuses one for which the prompt leaves no room."""
    limit = request.fields["max_tokens"]
    longest = max(map(len, request.prompts))
    if longest + (limit or 0) > CONTEXT:
        raise HttpError(
            400, f"However, you requested {limit or 0} output tokens and your prompt contains more."
        )
    for index, prompt in enumerate(request.prompts):
        yield Delta(index, "a" * (limit or CONTEXT - len(prompt)), "", [], None, "length", {}, {}, {})
    yield Usage.of(sum(map(len, request.prompts)), 1, {})


def written(lengths, limit):
    async def answer():
        request = Request({"prompt": [[1] * length for length in lengths], "max_tokens": limit})
        return [
            event async for event in LimitToContext(older_vllm, SimpleNamespace(context=CONTEXT))(request)
        ]

    *deltas, usage = asyncio.run(answer())
    assert (usage.prompt, [delta.index for delta in deltas]) == (sum(lengths), list(range(len(lengths))))
    return [len(delta.text) for delta in deltas]


@pytest.mark.parametrize("limit", [5, 50, 32000])
@pytest.mark.parametrize("lengths", [[10], [90], [10, 90, 60]], ids=str)
def test_each_reply_gets_its_limit_or_the_rest_of_the_context(lengths, limit):
    assert written(lengths, limit) == [min(limit, CONTEXT - length) for length in lengths]


def test_a_prompt_that_is_too_long_is_still_refused():
    with pytest.raises(HttpError, match="requested 0 output"):
        written([101], 5)
