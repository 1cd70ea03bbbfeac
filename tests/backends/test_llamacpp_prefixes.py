"""Our build of llama.cpp reads each prefix once, and answers as if it had read it again."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.commands import Server, eventually, in_process, request
from support.engines import WITH_ENGINES
from support.small_families import small_families

from launcher.server.site import free_port

pytestmark = pytest.mark.slow

FAMILIES = ["llama", "gemma3", "gpt-oss", "deepseek", "qwen3.5", "lfm2"]
RULES = " ".join(f"Rule {number}: room {7 * number} is closed." for number in range(20))


@pytest.fixture(scope="module")
def server(smollm_float32_gguf):
    flags = ("--context", "512", "--cache-tokens", "1024", "--concurrency", "4")
    with Server(smollm_float32_gguf, *flags, env=WITH_ENGINES) as running:
        yield running


def opening(desk, user):
    question = f"Visitor {user} asks: name {user + 2} rivers of Europe."
    return [{"role": "system", "content": f"{desk}. {RULES}"}, {"role": "user", "content": question}]


def ask(server, messages, **fields):
    """The text, the tokens that were read, and those that came from the cache."""
    reply = server.chat(messages=messages, max_tokens=8, **fields).json
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"] - cached, cached


def test_requests_that_arrive_together_read_their_prefix_once(server):
    with ThreadPoolExecutor(3) as pool:
        texts, _, cached = zip(
            *pool.map(lambda user: ask(server, opening("North", user)), range(3)), strict=True
        )
    assert [tokens > 200 for tokens in sorted(cached)] == [False, True, True]
    afresh = [ask(server, opening("North", user), cache_prompt=False) for user in range(3)]
    assert [(text, 0) for text in texts] == [(text, tokens) for text, _, tokens in afresh]


def test_a_conversation_finds_its_own_cache_after_others_with_its_prefix(server):
    firsts = [ask(server, opening("South", user)) for user in range(3)]
    for user, (text, read, cached) in enumerate(firsts):
        turn = [{"role": "assistant", "content": text}, {"role": "user", "content": "And lakes?"}]
        assert ask(server, opening("South", user) + turn)[2] > read + cached


def test_idle_conversations_give_way_and_the_latest_stay(server):
    def cached(digit):
        reply = server.request("/v1/completions", {"prompt": digit * 400, "max_tokens": 1})
        assert reply.status == 200, reply.text
        return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(digit) for digit in "121312"] == [0, 0, 399, 0, 399, 0]


def test_a_stream_reports_its_cached_tokens(server):
    ask(server, opening("East", 0))
    *_, last, _ = server.chat(
        messages=opening("East", 1), stream=True, stream_options={"include_usage": True}
    ).events
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] > 200


@pytest.fixture(scope="module")
def families(engine_python, llama_server):
    return small_families(engine_python, llama_server)


@pytest.mark.parametrize("family", FAMILIES)
def test_windows_and_states_are_shared_too(families, llama_server, spawn, family):
    """The prefix is longer than any window, and the replies then slide on past what they shared."""
    sizes = ("--context", "2048", "--cache-tokens", "8192", "--concurrency", "4")
    plan = in_process(
        "plan", families / f"{family}.gguf", "--profile", "cpu-16gb", "--backend", "llamacpp", *sizes
    )
    port, dice = free_port(), random.Random(0)
    spawn(
        llama_server, *plan["command"][1:], "--port", str(port), "--threads", "1", stderr=subprocess.DEVNULL
    )

    def is_ready():
        with suppress(OSError):
            return request(f"http://127.0.0.1:{port}/health").status == 200

    def letters(count):
        return dice.choices(range(100, 126), k=count)

    def score(prompt, **fields):
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 259, "temperature": 0, **fields}
        body["logit_bias"] = [[100, 100]]  # Any other byte may not be text.
        reply = request(f"http://127.0.0.1:{port}/completion", body).json
        scores = sorted(reply["completion_probabilities"][0]["top_logprobs"], key=lambda top: top["id"])
        return [top["logprob"] for top in scores], reply["timings"]["cache_n"]

    def distance(some, others):
        return max(abs(one - other) for one, other in zip(some, others, strict=True))

    eventually(is_ready)
    prefix = letters(1400)
    prompts = [prefix + letters(count) for count in (3, 3, 2, 200, 600, 600, 600, 40)]
    with ThreadPoolExecutor(4) as pool:
        shared, cached = zip(*pool.map(score, prompts), strict=True)
    assert sum(tokens > 800 for tokens in cached) == len(prompts) - 1, cached
    afresh = [score(prompt, cache_prompt=False)[0] for prompt in prompts]
    of_another_prefix = score(letters(1400) + prompts[1][1400:])[0]
    assert 5 * max(map(distance, shared, afresh)) < distance(afresh[1], of_another_prefix)
