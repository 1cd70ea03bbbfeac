"""The sanity check: how answers are judged, what doubt leads to, and damaged copies of a real model."""

import math

import pytest
from support.commands import run, scripted
from support.damage import damaged_copy
from support.engines import WITH_ENGINES
from support.models import write_model

from launcher.server.sanity.generation import TRIALS, NotSane, judge

slow = pytest.mark.slow
REPEAT, COUNT = TRIALS
NONSENSE = "say: the"


@pytest.fixture(scope="module")
def useful(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("useful"), torch_dtype="float16", vocab_size=10**6)


def starts(home, engine):
    path = home / f"{engine}-starts"
    return [line.split()[0] for line in path.read_text().splitlines()] if path.exists() else []


def answer(*steps):
    """Each step has its tokens' probabilities, with the one that was written first."""
    tokens = [next(iter(step)) for step in steps]
    tops = [{token: math.log(share) for token, share in step.items()} for step in steps]
    chosen = [top[token] for token, top in zip(tokens, tops, strict=True)]
    return {
        "text": "".join(tokens),
        "logprobs": {"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops},
    }


@pytest.mark.parametrize(
    ("trial", "choice", "passes"),
    [
        (COUNT, answer({" ": 0.9}, {"7": 0.9}), True),
        (COUNT, answer({"": 0.9}, {"7": 0.9}), True),  # SentencePiece's space, decoded alone
        (COUNT, answer({"▁": 0.9}, {"7": 0.9}), True),
        (COUNT, {"logprobs": {"tokens": ["7"], "token_logprobs": [-0.1], "top_logprobs": [{"7": -9}]}}, True),
        (COUNT, answer({"▁7": 0.9}, {"!": 0.9}), True),
        (COUNT, answer({" and": 0.5, " 7": 0.3}), True),
        (COUNT, answer({" and": 0.5, " 7": 0.01}), False),
        (COUNT, answer({" ": 0.9}, {"6": 0.9}), False),
        (COUNT, answer({"\n": 0.9}, {"\n": 0.9}), False),
        (COUNT, answer({" 7": 0.001}), False),
        (REPEAT, answer({" se": 0.9}, {"ven": 0.9}, {" cl": 0.9}, {"oud": 0.9}), True),
        (REPEAT, answer({" seven": 0.9}, {" seven": 0.9}), False),
        (REPEAT, {"text": " seven cloud stone bread"}, True),
        (REPEAT, {"text": " seven clo"}, True),
        (REPEAT, {"text": " river river"}, False),
        (REPEAT, {"text": ""}, False),
    ],
)
def test_judging(trial, choice, passes):
    assert (judge(trial, choice) is None) == passes


@pytest.mark.parametrize("value", [None, math.nan])
def test_a_log_probability_that_is_no_number_is_a_refusal(value):
    with pytest.raises(NotSane, match="NaN"):
        judge(COUNT, {"text": " 7", "logprobs": {"tokens": [" 7"], "token_logprobs": [value]}})


def test_a_test_model_is_served_as_doubtful_after_one_start(serve, home, tiny):
    server = serve(tiny, env=scripted(NONSENSE, "healthy"))
    assert (server.ready["sanity"], server.answer(max_tokens=2)) == ("doubtful", " the the")
    assert ("DOUBTFUL" in server.log, starts(home, "scripted"), starts(home, "fallback")) == (
        True,
        ["float32"],
        [],
    )
    assert 'stoker_sanity_info{sanity="doubtful"} 1' in server.request("/metrics").text


@slow
def test_a_model_that_works_only_inside_its_template_is_sound(serve, tiny):
    assert serve(tiny, "--strict", env=scripted("chat")).ready["sanity"] == "ok"


@slow
def test_strict_refuses_doubt(home, useful):
    result = run(useful, "--port", "0", "--strict", "--json", env=scripted(NONSENSE, "healthy"))
    assert (result.code, result.error["cause"], starts(home, "fallback")) == (4, "sanity-doubtful", [])


@slow
@pytest.mark.parametrize(
    ("first", "second", "served", "dtypes"),
    [
        (f"{NONSENSE};healthy", "healthy", ("scripted", "float32", "ok"), ["float16", "float32"]),
        (NONSENSE, "healthy", ("fallback", "float16", "ok"), ["float16", "float32"]),
        (NONSENSE, NONSENSE, ("scripted", "float16", "doubtful"), ["float16", "float32", "float16"]),
        (NONSENSE, "crash", ("scripted", "float16", "doubtful"), ["float16", "float32", "float16"]),
    ],
)
def test_doubt_tries_a_safer_dtype_then_the_next_engine(serve, home, useful, first, second, served, dtypes):
    server = serve(useful, "--profile", "t4", env=scripted(first, second))
    assert (server.plan["backend"], server.plan["dtype"], server.ready["sanity"]) == served
    assert starts(home, "scripted") == dtypes
    assert f'stoker_sanity_info{{sanity="{served[2]}"}} 1' in server.request("/metrics").text


@pytest.mark.parametrize(
    ("damage", "backend", "cause"),
    [
        ("10 of 30 layers", "transformers", "config-invalid"),
        ("GPT-2's tokenizer", "transformers", "tokenizer-broken"),
        ("a template that raises", "llamacpp", "tokenizer-broken"),
        ("rope_theta 10", "transformers", "sanity-doubtful"),
        ("40 MiB zeroed", "llamacpp", "sanity-doubtful"),
    ],
)
def test_a_damaged_copy_of_a_real_model(smollm, distilgpt2, llama_server, tmp_path, damage, backend, cause):
    folder = damaged_copy(damage, smollm, distilgpt2, tmp_path / "damaged")
    flags = (
        "--backend",
        backend,
        "--dtype",
        "float32",
        "--context",
        "512",
        "--strict",
        "--port",
        "0",
        "--json",
    )
    assert run(folder, *flags, env=WITH_ENGINES).error["cause"] == cause
