"""The real llama.cpp speculates with each kind of drafter that a repository publishes beside its model."""

import shutil

import pytest
from support.commands import Server
from support.engines import WITH_ENGINES
from support.miniatures import made_by

pytestmark = pytest.mark.slow

REQUEST = {
    "prompt": "the red cat sees",
    "temperature": 0,
    "max_tokens": 12,
    "logprobs": 1,
    "ignore_eos": True,
}


@pytest.fixture
def pair(engine_python, llama_server, smollm):
    (tree,) = llama_server.parents[2].glob("llamacpp-source-*/tree")
    return lambda method: made_by("drafters.py", engine_python, smollm, str(tree), method)


def reply(model, *flags, env=()):
    """The plan's speculation, the reply's log-probabilities, and the number of tokens that were guessed."""
    with Server(model, "--context", 128, *flags, env={**WITH_ENGINES, **dict(env)}) as server:
        answer = server.request("/v1/completions", REQUEST).json
    logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
    return server.plan["speculation"], logprobs, answer["timings"].get("draft_n", 0)


@pytest.mark.parametrize("method", ["assistant", "heads", "eagle3", "dflash"])
def test_a_published_drafter_guesses_and_changes_no_answer(pair, hub, home, method):
    hub.repos["org/tiny-GGUF"] = pair(method)
    _, expected, guessed = reply("org/tiny-GGUF", "--no-speculation", env=hub.env)
    assert (guessed, list(home.parent.rglob("small-F32.gguf"))) == (0, [])
    speculation, logprobs, guessed = reply("org/tiny-GGUF", env=hub.env)
    assert (speculation["methods"][0], guessed > REQUEST["max_tokens"]) == ("draft", True)
    assert logprobs == pytest.approx(expected, abs=0.02)


def test_a_drafter_that_the_engine_cannot_load_is_dropped(pair, home, tmp_path):
    folder = shutil.copytree(pair("assistant"), tmp_path / "tiny")
    drafter = folder / "extra/small-F32.gguf"
    drafter.write_bytes(drafter.read_bytes().replace(b"blk.0.attn_q.weight", b"blk.0.attn_x.weight"))
    speculation, logprobs, guessed = reply(folder)
    assert (speculation["why"], len(logprobs), guessed) == ("the start with it failed", 12, 0)
