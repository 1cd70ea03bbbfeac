"""The real MII. The conformance and agent suites run on it too."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import in_process
from support.engine_rigs import on_a_pretended_card, profile
from support.engines import OUT, WITH_ENGINES, checkpoint, reference_answer
from support.models import OPT_1_3B, SEVEN_B, write_model

PROMPTS = [
    "The capital of France is",
    "Once upon a time, there was a",
    "1, 2, 3, 4,",
    "She opened the door and",
]


def test_a_pickled_opt_gives_the_text_that_transformers_does(
    serve, mii_python, old_engine_python, opt, tmp_path
):
    model = checkpoint(old_engine_python, "like_metas_opt", opt, OUT)
    expected = reference_answer(old_engine_python, "greedy_until_a_tie", model, PROMPTS, 12)
    scores = reference_answer(old_engine_python, "prompt_logprobs", model, PROMPTS)
    card = on_a_pretended_card(mii_python, tmp_path)
    server = serve(
        model, "--backend", "mii", "--dtype", "float16", "--concurrency", 4, *card, env=WITH_ENGINES
    )
    for each, prompt, logprobs in zip(expected, PROMPTS, scores, strict=True):
        choice = server.complete(prompt, max_tokens=each["length"], echo=True, logprobs=0)
        assert choice["text"] == prompt + each["text"]
        assert choice["logprobs"]["token_logprobs"][1 : len(logprobs) + 1] == pytest.approx(
            logprobs, abs=0.15
        )
    assert sum(each["length"] for each in expected) > 5


def test_requests_share_the_planned_cache_and_not_one_context(serve, mii_python, agent_model, tmp_path):
    sizes = ("--context", 256, "--concurrency", 8, "--cache-tokens", 4096)
    server = serve(agent_model, "--backend", "mii", *sizes, *on_a_pretended_card(mii_python, tmp_path))
    arrivals = []

    def ask(number):
        chunks = server.client.completions.create(
            model="m",
            prompt=[number + 100] * 150,
            max_tokens=100,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        for _ in chunks:
            arrivals.append(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(4)))
    last_to_begin = max(map(arrivals.index, range(4)))
    assert set(arrivals[last_to_begin:]) == {0, 1, 2, 3}


MISTRAL = {
    **SEVEN_B,
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "sliding_window": 2048,
}


@pytest.mark.parametrize(
    ("config", "flags", "refusal"),
    [
        ({**OPT_1_3B, "activation_function": "gelu"}, (), "gelu"),
        ({**OPT_1_3B, "vocab_size": 50257}, (), "8 does not divide"),
        (MISTRAL, ("--context", "4096"), "sliding window"),
        (MISTRAL, ("--context", 2048), None),
    ],
)
def test_what_it_would_silently_compute_otherwise_is_refused(tmp_path, config, flags, refusal):
    card = profile(tmp_path, "a10", cuda_toolkit=(13, 0))
    made = in_process("plan", write_model(tmp_path / "model", **config), "--backend", "mii", *card, *flags)
    assert refusal in made["error"]["message"] if refusal else made["ok"]


def test_kernels_are_built_for_the_card_whatever_an_image_has_set(serve, mii_python, agent_model, tmp_path):
    card = on_a_pretended_card(mii_python, tmp_path)
    env = {"TORCH_CUDA_ARCH_LIST": "9.0a", "MAX_JOBS": "3"}  # DeepSpeed cannot read the first.
    variables = serve(agent_model, "--backend", "mii", "--concurrency", 1, *card, env=env).engine.environ()
    assert (variables["TORCH_CUDA_ARCH_LIST"], variables["MAX_JOBS"]) == ("8.6", "3")
