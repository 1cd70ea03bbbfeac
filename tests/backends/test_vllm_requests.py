"""What vLLM is sent. test_vllm_contracts.py checks the words of its refusals against both releases."""

import asyncio
from types import SimpleNamespace

import pytest
from launcher.backends.vllm.constraints import SendTools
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
    assert limit is not None  # as in its completions
    for index in range(len(request.prompts)):
        yield Delta(index, "a" * limit, "", [], None, "length", {}, {}, {})
    yield Usage.of(sum(map(len, request.prompts)), 1, {})


async def count_tokens(request):
    return len(request.prompts[0])


def written(lengths, limit):
    async def answer():
        request = Request({"prompt": [[1] * length for length in lengths], "max_tokens": limit})
        engine = SimpleNamespace(context=CONTEXT, count_tokens=count_tokens)
        return [event async for event in LimitToContext(older_vllm, engine)(request)]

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


def test_every_tool_under_a_grammar_is_held_to_an_object():
    tools = [{"type": "function", "function": {"name": "loose", "parameters": {"type": "object"}}}]
    sent = SendTools(None, None).with_tools(Request({"tools": tools}), tools).fields
    assert sent["tools"][0]["function"]["strict"] is True
    assert sent["chat_template_kwargs"]["tools"] == tools
    assert "strict" not in tools[0]["function"]
