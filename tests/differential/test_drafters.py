"""The real engines speculate with each kind of drafter: published beside a GGUF file, or as a checkpoint."""

import json
import re
import shutil
from urllib.request import urlopen

import pytest
from support.commands import Server
from support.drafter_models import LAYOUTS, drafter_config, drafter_shapes
from support.engines import WITH_ENGINES
from support.miniatures import made_by

from launcher.backend import EngineArguments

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


MINIATURE = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "torch_dtype": "float32",
    "tie_word_embeddings": True,
    "num_hidden_layers": 8,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 49408,
    "max_position_embeddings": 512,
}
REPEATED = {**REQUEST, "prompt": [260] * 8}  # The smaller vocabularies have this token.


@pytest.fixture(scope="module")
def checkpoints(engine_python, smollm):
    configs = {layout: drafter_config(layout, MINIATURE) for layout in LAYOUTS}
    drafters = {layout: (config, drafter_shapes(layout, config)) for layout, config in configs.items()}
    described = json.dumps({"model": MINIATURE, "drafters": drafters})
    return made_by("drafter_checkpoints.py", engine_python, smollm, described)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_llamacpp_converts_a_checkpoint_whose_guesses_then_hold(checkpoints, llama_server, home, layout):
    """The arguments leave out the lookup, which would guess this reply too."""
    alone = ("--", "--spec-type", f"draft-{layout.partition('-')[0]}")
    flags = ("--backend", "llamacpp", "--context", 128, "--draft", checkpoints / layout, *alone)
    with Server(checkpoints / "model", *flags, env=WITH_ENGINES) as server:
        answer = server.request("/v1/completions", REPEATED).json
    assert answer["choices"][0]["text"] == " the" * 12
    assert answer["timings"]["draft_n_accepted"] == answer["timings"]["draft_n"] >= 6


def accepted_tokens(server):
    """From the metrics of the engine that this server has started."""
    port = EngineArguments(tuple(server.engine.cmdline())).text("--port")
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        counts = re.findall(
            r"^\w+:spec_decode_num_accepted_tokens_total\S* (\S+)", reply.read().decode(), re.M
        )
    return sum(map(float, counts))


@pytest.mark.parametrize("layout", ["eagle3-llama", "eagle3-speculators", "dflash"])
def test_vllm_guesses_with_a_checkpoint(checkpoints, vllm_python, home, layout):
    flags = ("--engine-python", vllm_python, "--context", 128, "--draft", checkpoints / layout)
    with Server(checkpoints / "model", "--backend", "vllm", *flags, env=WITH_ENGINES) as server:
        answer = server.request("/v1/completions", REPEATED).json
        accepted = accepted_tokens(server)
    assert answer["choices"][0]["text"] == " the" * 12
    assert accepted >= 6
