"""The real llama.cpp guesses tokens ahead, and answers as it does without."""

from pathlib import Path

import pytest
from support.commands import Server, run, succeed
from support.engines import OUT, WITH_ENGINES, checkpoint
from support.real_shapes import shape

pytestmark = pytest.mark.slow

CODE = """def read_settings(path):
    with open(path, encoding="utf-8") as file:
        lines = [line.strip() for line in file if "=" in line]
    return dict(line.split("=", 1) for line in lines)

"""
REPEATING, PROSE = 2 * CODE + CODE.partition(" as file")[0], "The water cycle begins when"


def replies(model, *arguments, prompts=(REPEATING, PROSE)):
    """The methods in the plan; then each reply's text, log-probabilities, and guesses: made and accepted."""
    with Server(model, "--context", 512, *arguments, env=WITH_ENGINES) as server:
        fields = {"temperature": 0, "max_tokens": 24, "logprobs": 1, "ignore_eos": True}
        answers = [server.request("/v1/completions", {"prompt": text, **fields}).json for text in prompts]
    return {
        "methods": server.plan["speculation"]["methods"],
        "texts": [answer["choices"][0]["text"] for answer in answers],
        "logprobs": [p for answer in answers for p in answer["choices"][0]["logprobs"]["token_logprobs"]],
        "guessed": [answer["timings"].get("draft_n", 0) for answer in answers],
        "accepted": [answer["timings"].get("draft_n_accepted", 0) for answer in answers],
    }


def assert_same_answers(ours, plain):
    assert (plain["methods"], any(plain["guessed"])) == ([], False)
    assert ours["texts"] == plain["texts"]
    assert ours["logprobs"] == pytest.approx(plain["logprobs"], abs=0.05)


@pytest.fixture(scope="module")
def float32(smollm_float32_gguf):
    return smollm_float32_gguf.parent


@pytest.fixture(scope="module")
def plain(float32):
    return replies(float32, "--no-speculation")


def test_text_that_repeats_is_looked_up(float32, plain):
    ours = replies(float32)
    assert_same_answers(ours, plain)
    assert (ours["methods"], ours["accepted"][0] > 10, ours["guessed"][1]) == (["ngram"], True, 0)


def test_a_draft_is_downloaded_converted_and_guesses_prose(float32, plain, smollm, hub, monkeypatch):
    hub.repos["org/draft"] = smollm
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    ours = replies(float32, "--draft", "org/draft")
    assert_same_answers(ours, plain)
    assert (ours["methods"], ours["accepted"][1] > 10) == (["draft", "ngram"], True)


def test_a_draft_that_the_engine_would_drop_fails_the_start(float32, tmp_path):
    """It has the same tokens, but begins each prompt with another. Only the engine looks at that."""
    model, key = Path(float32, "model.gguf"), b"tokenizer.ggml.add_bos_token\x07\0\0\0"
    with open(model, "rb") as original, open(tmp_path / "draft.gguf", "wb") as draft:
        draft.write(original.read(2**22).replace(key + b"\0", key + b"\1"))
        draft.truncate(model.stat().st_size)
    result = run(float32, "--draft", draft.name, "--port", 0, "--json", env=WITH_ENGINES, timeout=120)
    assert (result.error["cause"], result.error["phase"]) == ("draft-mismatch", "start")


def test_a_models_own_heads_guess(llama_server, engine_python, smollm, home):
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "dtype": "float32"}
    config = shape("qwen3_5_text", 4, 256, 4, 2, 256, 49152, 512, **linear)
    qwen = checkpoint(engine_python, "make_with_prediction_head", smollm, OUT, config)
    ours = replies(qwen, "--backend", "llamacpp", prompts=[PROSE])
    (converted,) = home.glob("prepared/*/model.gguf")
    assert_same_answers(ours, replies(converted, "--no-speculation", prompts=[PROSE]))
    assert (ours["methods"], 0 < ours["accepted"][0] < ours["guessed"][0]) == (["mtp"], True), ours
    assert succeed("plan", converted, env=WITH_ENGINES)["speculation"]["methods"] == ["mtp"]
