"""What --prefer throughput tells vLLM. test_vllm_contracts.py has its own parser read such commands."""

import pytest
from support.commands import in_process
from support.models import EIGHT_B, SEVENTY_B, write_model

from launcher.backend import EngineArguments

MIXTURE = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 8}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    configs = {"8B": EIGHT_B, "70B": SEVENTY_B, "mixture": SEVENTY_B | MIXTURE}
    return {name: write_model(root / name, **config) for name, config in configs.items()}


def flags(model, profile, *arguments):
    made = in_process("plan", model, "--profile", profile, "--backend", "vllm", *arguments)
    assert "error" not in made, made
    return EngineArguments(tuple(made["command"]))


@pytest.mark.parametrize(("profile", "has_fp8"), [("h100", True), ("rtx-5090", True), ("a100-80gb", False)])
def test_fp8_where_the_card_computes_in_it_and_larger_steps(models, profile, has_fp8):
    ours = flags(models["8B"], profile, "--prefer", "throughput")
    usual = flags(models["8B"], profile, "--prefer", "quality")
    assert (ours.has("--quantization"), usual.has("--quantization")) == (has_fp8, False)
    assert (ours.text("--performance-mode"), usual.has("--performance-mode")) == ("throughput", False)
    assert ours.number("--max-num-batched-tokens") == 2 * usual.number("--max-num-batched-tokens")


def test_a_split_model_gets_copies(models):
    ours = flags(models["70B"], "a100-80gb:8", "--prefer", "throughput")
    copies, width = ours.number("--data-parallel-size"), ours.number("--tensor-parallel-size")
    assert (copies > 1, width > 1, copies * width, ours.has("--enable-expert-parallel")) == (
        True,
        True,
        8,
        False,
    )


@pytest.mark.parametrize(
    ("arguments", "is_on"),
    [
        ("--prefer throughput", True),
        ("", False),
        ("--prefer throughput -- --no-enable-expert-parallel", False),
    ],
)
def test_expert_parallelism(models, arguments, is_on):
    assert flags(models["mixture"], "h100:8", *arguments.split()).has("--enable-expert-parallel") == is_on
