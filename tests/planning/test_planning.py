"""The compromises that fit a model, and the choice among engines."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launcher.backends.llamacpp.install.binary import LlamaServer
from support import schemes
from support.commands import succeed
from support.models import EIGHT_B, OPT_1_3B, SEVEN_B, SEVENTY_B, write_model

import launcher
from launcher.backend import Environment
from launcher.causes import CAUSES
from launcher.config import Settings
from launcher.facts.gather import gather_facts, load_backends
from launcher.hardware.profiles import built_in, load_profile
from launcher.models.model import Model, Quantization, Weights
from launcher.models.origin import Origin
from launcher.models.shape import read_shape
from launcher.planning.plan import Facts
from launcher.planning.planner import make_plan
from launcher.units import GIB

BACKENDS = load_backends()[0]


@pytest.fixture
def plan(tmp_path):
    def make(config, profile, machine=(), environments=(), **options):
        facts = gather_facts(
            str(write_model(tmp_path / "model", **config)), Settings(profile=profile, **options), to_run=False
        )
        return make_plan(
            replace(facts, machine=replace(facts.machine, **dict(machine)), environments=environments)
        )

    return make


@pytest.fixture
def refusal(plan):
    def make(*arguments, **options):
        with pytest.raises(launcher.StokerError) as raised:
            plan(*arguments, **options)
        return raised.value

    return make


def causes(plan):
    return {rejection.backend: rejection.cause for rejection in plan.rejected}


@pytest.mark.parametrize(
    ("profile", "free", "expected"),
    [
        ("rtx-3090", None, ("cuda", 1, None, set())),
        ("t4:4", None, ("cuda", 2, None, {"devices"})),
        ("t4", None, ("cuda", 1, "8bit", {"quantization"})),
        ("t4", 11, ("cuda", 1, "8bit", {"quantization", "context"})),
        ("rtx-3060-laptop", 4.5, ("cpu", 1, "4bit", {"device", "quantization", "context"})),
    ],
)
def test_each_compromise_is_made_only_when_needed_and_is_listed(plan, profile, free, expected):
    machine = {"memory_free": 9 * GIB, "accelerators": _with_free(profile, free)}
    made = plan(EIGHT_B, profile, machine, backend="transformers")
    setup, listed = made.setup, {change.what for change in made.changes} - {"dtype", "torch_dtype"}
    assert (setup.device.kind, len(setup.devices), setup.quantize, listed) == expected
    assert 2048 <= setup.context < 32768 if "context" in listed else setup.context == 32768


def _with_free(profile, gibibytes):
    cards = load_profile(profile).accelerators
    return tuple(replace(card, memory_free=int(gibibytes * GIB)) for card in cards) if gibibytes else cards


def test_the_context_is_shortened_before_precision_is_given_up_even_when_strict(plan):
    made = plan(EIGHT_B, "rtx-3090", {"accelerators": _with_free("rtx-3090", 18)}, strict=True)
    assert (made.quantization, made.fallbacks) == (None, ())
    assert 2048 <= made.setup.context < 32768


def test_a_refusal_has_the_numbers_and_a_command_that_works(refusal):
    error = refusal(EIGHT_B, "t4", strict=True)
    assert error.cause == "out-of-memory"
    assert "14.0 GiB of float16 weights" in error.message
    assert "14.6 GiB is free" in error.message
    assert succeed(*shlex.split(error.commands[0])[1:])["quantization"] == "8bit"


def test_force_overrides_a_prediction(plan, refusal):
    assert refusal(SEVENTY_B, "t4").cause == "out-of-memory"
    forced = plan(SEVENTY_B, "t4", force=True, backend="vllm")
    assert forced.memory.total > forced.available
    assert plan(SEVENTY_B, "t4", force=True).backend_name == "transformers"
    assert plan(SEVEN_B, "v100", force=True).backend_name != "vllm"  # which --force would wave through


@pytest.mark.parametrize(
    ("profile", "kind", "dtype"),
    [
        ("a10", "llama", "bfloat16"),
        ("v100", "llama", "float16"),
        ("t4", "gemma2", "float32"),
        ("cpu-16gb", "llama", "float16"),
    ],
)
def test_dtype(plan, profile, kind, dtype):
    config = {"torch_dtype": "bfloat16", "model_type": kind, "architectures": [f"{kind.title()}ForCausalLM"]}
    assert plan(config, profile).setup.dtype == dtype


def test_explicit_choices_are_refused_rather_than_replaced(refusal):
    assert refusal(SEVEN_B, "t4:2", dtype="bfloat16").cause == "dtype-unsupported"
    assert refusal(SEVEN_B, "h100", context=5000).cause == "context-too-long"
    assert refusal(SEVEN_B, "h100:4", backend="lmdeploy", devices=(0, 1, 2)).cause == "parallel-indivisible"
    assert refusal(SEVEN_B, "h100", devices=(1,)).cause == "device-not-visible"
    assert refusal(SEVEN_B, "h100", backend="vlm").fix.endswith("--profile h100")


def test_disk_and_host_memory_count_too(refusal):
    assert "for the engine" in refusal(SEVEN_B, "h100", {"disk_free": GIB // 2}).message
    assert refusal(SEVEN_B, "h100", {"memory_free": GIB // 4}).cause == "host-out-of-memory"


@pytest.mark.parametrize(
    ("profile", "torch"),
    [
        ("h100", "2.13.0 (CUDA 13.0)"),
        ("rtx-3060-laptop", "2.10.0 (CUDA 12.8)"),
        ("v100", "2.10.0 (CUDA 12.8)"),
        ("cpu-16gb", "2.13.0 (cpu)"),
        ("mi300x", "2.13.0 (rocm7.1)"),
        ("ascend-910b", "2.9.0 (npu)"),
    ],
)
def test_the_build_of_torch_follows_the_machine(plan, profile, torch):
    assert str(plan({}, profile, backend="transformers").support.needs.torch) == f"torch {torch}"


def test_an_installed_engine_is_used_and_a_faster_one_is_mentioned(plan):
    installed = Environment(Path("python"), {"torch": "2.10.0", "transformers": "4.57.6"}, "cuda", (12, 8))
    made = plan(SEVEN_B, "rtx-3090", environments=(installed,), prefer="quality")
    assert (made.backend_name, made.to_install, made.advice[0]) == (
        "transformers",
        (),
        "vllm would be faster: serve install vllm",
    )
    for_cpu = replace(installed, accelerator="cpu")
    assert plan(SEVEN_B, "rtx-3090", environments=(for_cpu,), prefer="quality").backend_name == "vllm"


def test_a_cpu_build_of_llama_cpp_wins_on_a_cpu_and_never_over_a_gpu(plan):
    installed = (LlamaServer(Path("llama-server")),)
    assert plan({}, "cpu-16gb").advice == ("llamacpp would be faster: serve install llamacpp",)
    assert plan({}, "cpu-16gb", environments=installed).backend_name == "llamacpp"
    assert plan({}, "v100", environments=installed).setup.device.kind == "cuda"
    assert plan({**OPT_1_3B}, "cpu-16gb", environments=installed).backend_name == "transformers"


def test_the_laptop_rejects_mii_for_its_toolkit(plan):
    made = plan(OPT_1_3B, "rtx-3060-laptop")
    assert (made.setup.device.kind, made.setup.dtype, causes(made)["mii"]) == (
        "cuda",
        "float16",
        "toolkit-mismatch",
    )
    matching = plan(OPT_1_3B, "rtx-3060-laptop", {"cuda_toolkit": (12, 1)}, backend="mii")
    assert matching.memory.total <= matching.available
    assert matching.memory.kv_cache >= 2048 * matching.model.shape.kv_bytes_per_token


def test_the_older_vllm_is_not_given_a_mig_instance(plan):
    instance = replace(load_profile("a100-80gb").accelerators[0], selector="MIG-1", partition=True)
    old, new = ({"accelerators": (instance,), "driver_cuda": cuda} for cuda in ((12, 8), (13, 0)))
    assert causes(plan(SEVEN_B, "a100-80gb", old))["vllm"] == "device-unsupported"
    assert plan(SEVEN_B, "a100-80gb", new).backend_name == "vllm"


@pytest.mark.parametrize("method", ["awq", "gptq"])
@pytest.mark.parametrize("machine", [{}, {"driver_cuda": (12, 4), "container_runtime": None}])
def test_quantised_checkpoints_find_an_engine_with_their_kernels(plan, method, machine):
    made = plan({**SEVEN_B, "quantization_config": getattr(schemes, method)()}, "rtx-3090", machine)
    assert (made.backend_name, made.quantization, made.recipe.needs_copy) == ("vllm", method, False)
    assert made.support.needs.torch.cuda[0] == (12 if machine else 13)
    assert causes(made)["transformers"] == "quantization-unsupported"


def test_tgi_gets_no_dtype_for_a_quantised_checkpoint(plan):
    quantised = {**SEVEN_B, "quantization_config": {"quant_method": "awq", "bits": 4}}
    assert "--dtype" not in plan(quantised, "rtx-3090", backend="tgi").preview().command
    assert "--dtype" in plan(SEVEN_B, "rtx-3090", backend="tgi").preview().command


def test_a_misspelt_engine_suggests_the_right_one(refusal):
    assert refusal({}, "cpu-16gb", backend="llama.cpp").fix.startswith("Did you mean llamacpp?")


def test_ascend(plan, refusal):
    old = plan(SEVEN_B, "ascend-910prob:8")
    assert (old.backend_name, old.setup.device.kind, old.setup.dtype, causes(old)["mindie"]) == (
        "transformers",
        "npu",
        "float16",
        "device-unsupported",
    )
    assert plan(SEVEN_B, "ascend-910prob:8", backend="mindie", force=True).backend_name == "mindie"
    assert not any("faster" in tip for tip in old.advice)
    assert plan(SEVEN_B, "ascend-910b:8").backend_name == "mindie"
    assert "No torch_npu" in refusal(SEVEN_B, "ascend-910prob", {"cann": "7.0.0"}, strict=True).message


@pytest.mark.parametrize(
    ("backend", "profile", "machine", "cause"),
    [
        ("vllm", "v100", {}, "device-unsupported"),
        ("vllm", "a10", {"driver_cuda": (11, 8)}, "driver-too-old"),
        ("vllm", "a10", {"compiler": False}, "jit-build-failed"),
        ("lmdeploy", "a10", {"python_headers": False}, "jit-build-failed"),
        ("lmdeploy", "a10", {"python": (3, 14)}, "dependency-conflict"),
        ("mii", "t4", {}, "device-unsupported"),
        ("tgi", "a10", {"container_runtime": None}, "container-runtime-missing"),
        ("tgi", "a10", {"driver_cuda": (12, 1)}, "driver-too-old"),
        ("mindie", "ascend-910b", {"mindie": None}, "engine-not-found"),
        ("mindie", "ascend-910b", {"mindie": "1.0.RC1"}, "engine-too-old"),
        ("llamacpp", "cpu-16gb", {"compiler": False, "os": "macos"}, "compiler-missing"),
    ],
)
def test_verdicts(refusal, backend, profile, machine, cause):
    assert refusal({}, profile, machine, backend=backend).cause == cause


def test_the_tool_parser_comes_from_the_template(plan):
    config = {
        "chat_template": "{{ messages }}{{ tools }}<tool_call>",
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
    }
    for backend, parser in (("vllm", "hermes"), ("lmdeploy", "qwen")):
        command = plan(config, "a10", backend=backend, engine_args=("--extra", "a b")).preview().command
        assert command[command.index("--tool-call-parser") + 1] == parser
        assert command[-2:] == ("--extra", "a b")


@st.composite
def facts(draw):
    kind = draw(st.sampled_from(["llama", "gemma2", "opt", "qwen2"]))
    heads = draw(st.sampled_from([8, 12, 32, 71]))
    config = {
        "model_type": kind,
        "num_hidden_layers": draw(st.integers(1, 80)),
        "hidden_size": heads * draw(st.sampled_from([64, 128])),
        "num_attention_heads": heads,
        "num_key_value_heads": draw(st.sampled_from([1, heads])),
        "max_position_embeddings": draw(st.sampled_from([512, 4096, 131072])),
    }
    values = 12 * config["num_hidden_layers"] * config["hidden_size"] ** 2
    stored = draw(st.sampled_from([None, None, Quantization("awq", 4), Quantization("bitsandbytes", 4)]))
    dtype = draw(st.sampled_from(["bfloat16", "float16", "float32"]))
    plain = values // 10 if stored else values
    weights = Weights(
        "safetensors",
        ("w",),
        2 * values,
        values,
        dtype,
        plain,
        (values - plain) // 2,
        plain * 9 // 10,
        quantization=stored,
    )
    name = "OPTForCausalLM" if kind == "opt" else f"{kind.title()}ForCausalLM"
    model = Model(
        Origin("m", "m", Path("m"), {}, "m"),
        config,
        config,
        kind,
        name,
        read_shape(config),
        weights,
        overflows_float16=kind == "gemma2",
    )
    machine = load_profile(draw(st.sampled_from(sorted(built_in()))))
    cards = [
        replace(card, selector=str(n), memory_free=int(card.memory_free * draw(st.floats(0.2, 1))))
        for n in range(draw(st.integers(1, 4)))
        for card in machine.accelerators
    ]

    def maybe(*choices):
        return draw(st.sampled_from([None] * 2 * len(choices) + list(choices)))

    options = Settings(
        backend=maybe(*(backend.name for backend in BACKENDS)),
        dtype=maybe("bfloat16", "float16", "float32"),
        context=maybe(300, 4096),
        quantize=maybe("8bit", "4bit", "none"),
        devices=maybe((0,), (1, 0)),
        strict=draw(st.booleans()),
        cache_tokens=maybe(4096, 100_000),
    )
    if concurrency := maybe(1, 8, 300):
        options = options.with_flags(concurrency=concurrency)
    return Facts((model,), replace(machine, accelerators=tuple(cards)), options, BACKENDS)


@settings(max_examples=400)
@given(facts())
@pytest.mark.slow
def test_an_accepted_plan_fits_suits_the_device_and_keeps_every_explicit_choice(facts):
    try:
        plan = make_plan(facts)
    except launcher.StokerError as error:
        assert error.cause in CAUSES and not re.search(r"(^|[.:] )Its? ", error.message)  # noqa: PT017, PT018
        return
    asked, setup, model = facts.settings, plan.setup, plan.model
    assert all(plan.memory.total <= device.memory_free for device in setup.devices)
    assert setup.dtype != "bfloat16" or all(map(facts.machine.has_bfloat16, setup.devices))
    assert setup.dtype != "float16" or not model.overflows_float16
    assert asked.backend in (None, plan.backend_name)
    assert asked.dtype in (None, setup.dtype)
    assert asked.context in (None, setup.context)
    assert asked.context or min(2048, model.shape.context) <= setup.context <= min(32768, model.shape.context)
    assert (
        asked.quantize is None
        or model.weights.quantization
        or setup.quantize == {"none": None}.get(asked.quantize, asked.quantize)
    )
    assert asked.asked_concurrency in (None, setup.concurrency)
    assert asked.cache_tokens in (None, setup.cache_tokens)
    assert 0 < plan.memory.kv_cache_min <= plan.memory.kv_cache
    if asked.devices:
        assert setup.devices == tuple(facts.machine.accelerators[index] for index in asked.devices)
    if plan.support.splits_heads:
        assert model.shape.heads % setup.tensor_parallel == 0
    if asked.strict:
        assert (setup.quantize is None or asked.quantize) and not plan.fallbacks  # noqa: PT018
        assert (setup.device.kind == "cpu") == (not facts.machine.accelerators)
    assert plan.to_json()["command"]


def test_a_card_with_only_the_output_layer_does_not_hide_the_cache():
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8}
    config |= {"num_key_value_heads": 1, "max_position_embeddings": 512}
    weights = Weights("safetensors", ("w",), 12 * 2**20, 6 * 2**20, "bfloat16", 6 * 2**20)
    origin = Origin("m", "m", Path("m"), {}, "m")
    model = Model(origin, config, config, "llama", "LlamaForCausalLM", read_shape(config), weights)
    options = Settings(backend="llamacpp", quantize="4bit", devices=(0, 1))
    memory = make_plan(Facts((model,), load_profile("rtx-3090:2"), options, BACKENDS)).memory
    assert 0 < memory.kv_cache_min <= memory.kv_cache
