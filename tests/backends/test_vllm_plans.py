"""The release, kernels and variables that vLLM gets on each machine."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from launcher.backends.vllm import Vllm
from support.commands import STAND_INS
from support.models import SEVEN_B, write_model

from launcher.backend import EngineArguments, Environment, StokerError
from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan
from launcher.units import size


def family(model_type, architecture, **numbers):
    return {
        **SEVEN_B,
        "num_hidden_layers": 2,
        "model_type": model_type,
        "architectures": [architecture],
        **numbers,
    }


def quantised(config, method, **options):
    return {**config, "quantization_config": {"quant_method": method, "bits": 4, **options}}


LLAMA = family("llama", "LlamaForCausalLM")
MIXTRAL = family("mixtral", "MixtralForCausalLM", num_local_experts=8)
DEEPSEEK = family("deepseek_v3", "DeepseekV3ForCausalLM", kv_lora_rank=512, qk_rope_head_dim=64)
GEMMA = family("gemma3_text", "Gemma3ForCausalLM", head_dim=256)
GEMMA_WITH_IMAGES = family(
    "gemma3", "Gemma3ForConditionalGeneration", text_config=GEMMA, vision_config={"hidden_size": 64}
)
GPT_OSS = family("gpt_oss", "GptOssForCausalLM", num_local_experts=8)
BLOOM = family("bloom", "BloomForCausalLM")
CPU_BUILD = Environment(Path("/env/bin/python"), {"vllm": "0.32.0+cpu", "torch": "2.13.0+cpu"})


@pytest.fixture
def plan(tmp_path):
    def make(config, profile, named=None, installed=(), machine=(), backend="vllm", **options):
        settings = Settings(profile=profile, backend=backend, **options)
        facts = gather_facts(str(write_model(tmp_path, **config)), settings, to_run=False)
        if named:
            settings, installed = settings.with_flags(engine_python=named.executable), (named,)
        machine = replace(facts.machine, **dict(machine))
        return make_plan(replace(facts, settings=settings, machine=machine, environments=installed))

    return make


@pytest.fixture
def cause(plan):
    def find(*arguments, **options):
        with pytest.raises(StokerError) as raised:
            plan(*arguments, **options)
        return raised.value.cause

    return find


def flag(plan, name):
    return EngineArguments(plan.preview().command).text(name)


def test_a_cpu_build_runs_only_when_it_is_named(plan):
    assert plan(LLAMA, "cpu-16gb", CPU_BUILD).setup.device.kind == "cpu"
    for_cuda = replace(CPU_BUILD, packages={"vllm": "0.35.0"}, accelerator="cuda", cuda=(13, 0))
    for given in ({}, {"installed": (CPU_BUILD,)}, {"named": for_cuda}):
        rejected = plan(LLAMA, "cpu-16gb", backend=None, **given).rejected
        assert [engine.for_other_devices for engine in rejected if engine.backend == "vllm"] == [True]


def test_a_cpu_build_does_not_take_the_place_of_a_gpu(cause):
    assert cause(LLAMA, "a10", CPU_BUILD) == "device-not-visible"


def test_a_cpu_build_is_given_no_quantised_weights(cause):
    assert cause(quantised(LLAMA, "awq"), "cpu-16gb", CPU_BUILD) == "quantization-unsupported"
    assert cause(LLAMA, "cpu-16gb", CPU_BUILD, quantize="8bit") == "quantization-unsupported"


def test_an_older_cpu_build_is_told_its_cache_in_a_variable(plan):
    older = replace(CPU_BUILD, packages={"vllm": "0.19.1+cpu"})
    made = [plan(LLAMA, "cpu-16gb", build, cache_tokens=4096) for build in (older, CPU_BUILD)]
    assert [each.preview().env.get("VLLM_CPU_KVCACHE_SPACE") for each in made] == ["1", None]


@pytest.mark.parametrize(
    ("config", "profile", "driver", "release", "attention"),
    [
        (LLAMA, "t4", (13, 0), "vllm", "TRITON_ATTN"),
        (LLAMA, "rtx-4090", (13, 0), "vllm", None),
        (GEMMA, "rtx-3090", (13, 0), "vllm", None),
        (GEMMA_WITH_IMAGES, "rtx-3090", (13, 0), "vllm", "TRITON_ATTN"),
        (GEMMA_WITH_IMAGES, "a100-80gb", (12, 8), "vllm-cu12", "TRITON_ATTN"),
        (GEMMA_WITH_IMAGES, "rtx-5090", (13, 2), "vllm", "TRITON_ATTN"),
        (GEMMA_WITH_IMAGES, "h100", (13, 0), "vllm", None),
        (GPT_OSS, "rtx-5090", (13, 2), "vllm", "TRITON_ATTN"),
        ({**LLAMA, "head_dim": 320}, "l4", (13, 0), "vllm", "TRITON_ATTN"),
        (LLAMA, "h100", (12, 4), "vllm-cu12", None),
        (BLOOM, "h100", (13, 0), "vllm", "TRITON_ATTN"),
        (BLOOM, "h100", (13, 2), "vllm", None),
        (LLAMA, "rtx-5090", (13, 0), "vllm", "TRITON_ATTN"),
        (LLAMA, "rtx-5090", (13, 2), "vllm", None),
        (LLAMA, "rtx-5090", (12, 8), "vllm-cu12", "TRITON_ATTN"),
        (LLAMA, "rtx-5090", (12, 9), "vllm-cu12", None),
        (LLAMA, "dgx-spark", (13, 0), "vllm", "TRITON_ATTN"),
        (LLAMA, "b200", (13, 0), "vllm", "FLASH_ATTN"),
        (GEMMA, "b200", (13, 0), "vllm", "TRITON_ATTN"),
        (LLAMA, "b200", (12, 9), "vllm-cu12", "TRITON_ATTN"),
        (DEEPSEEK, "b200", (13, 0), "vllm", "CUTLASS_MLA"),
        (DEEPSEEK, "rtx-5090", (13, 0), "vllm-cu12", None),
        (quantised(LLAMA, "awq"), "rtx-5090", (13, 0), "vllm-cu12", None),
        (quantised(LLAMA, "awq"), "rtx-5090", (13, 2), "vllm", None),
        (quantised(LLAMA, "gptq", group_size=128), "h100", (12, 4), "vllm-cu12", None),
        (quantised(MIXTRAL, "awq"), "h100", (13, 0), "vllm", None),
        (quantised(LLAMA, "fp8", bits=8), "rtx-5090", (13, 0), "vllm", "TRITON_ATTN"),
    ],
)
def test_the_release_and_the_attention_suit_the_driver(plan, config, profile, driver, release, attention):
    made = plan(config, profile, machine={"driver_cuda": driver})
    assert (made.support.needs.engine, flag(made, "--attention-backend")) == (release, attention)


@pytest.mark.parametrize(
    ("config", "profile", "driver"),
    [
        (quantised(MIXTRAL, "awq"), "h100", (12, 8)),
        (quantised(LLAMA, "gptq", group_size=32), "h100", (12, 8)),
        (quantised(LLAMA, "awq"), "rtx-5090", (12, 8)),
        (DEEPSEEK, "b200", (12, 9)),
    ],
)
def test_kernels_that_nothing_replaces_need_a_newer_driver(cause, config, profile, driver):
    assert cause(config, profile, machine={"driver_cuda": driver}) == "driver-too-old"


def test_an_older_driver_changes_the_vision_encoder_too_and_the_plan_says_so(plan):
    vision = family(
        "llava", "LlavaForConditionalGeneration", text_config=LLAMA, vision_config={"hidden_size": 64}
    )
    old, new = (plan(vision, "rtx-5090", machine={"driver_cuda": cuda}) for cuda in ((13, 0), (13, 2)))
    assert [flag(made, "--mm-encoder-attn-backend") for made in (old, new)] == ["TORCH_SDPA", None]
    assert ["CUDA 13.2" in str(list(map(str, made.changes))) for made in (old, new)] == [True, False]


@pytest.mark.parametrize(
    ("config", "profile", "options", "kernels"),
    [
        (MIXTRAL, "dgx-spark", {}, "triton"),
        (MIXTRAL, "b200", {"quantize": "8bit"}, "triton"),
        (quantised(MIXTRAL, "fp8", bits=8), "rtx-5090", {}, "triton"),
        (quantised(GPT_OSS, "mxfp4"), "b200", {}, "triton"),
        (quantised(MIXTRAL, "awq"), "b200", {}, None),
        (MIXTRAL, "b200", {"engine_args": ("--moe-backend", "flashinfer_trtllm")}, "flashinfer_trtllm"),
        (MIXTRAL, "h100", {}, "triton"),
        (MIXTRAL, "a100-80gb", {}, None),
        (LLAMA, "b200", {}, None),
    ],
)
def test_experts_from_hopper_on_get_kernels_that_need_no_toolkit(plan, config, profile, options, kernels):
    made = plan(config, profile, machine={"driver_cuda": (13, 2)}, **options)
    assert (flag(made, "--moe-backend"), made.preview().command.count("--moe-backend")) == (
        kernels,
        bool(kernels),
    )


def test_the_users_own_attention_is_the_only_one(plan):
    made = plan(LLAMA, "b200", engine_args=("--attention-config", '{"backend": "FLASHINFER"}'))
    assert flag(made, "--attention-backend") is None


def test_turing_has_no_room_for_wide_heads_in_float32(plan, cause):
    assert cause(GEMMA, "t4") == "device-unsupported"
    assert plan({**GEMMA, "head_dim": 128}, "t4").setup.dtype == "float32"
    assert plan({**LLAMA, "head_dim": 256, "torch_dtype": "float32"}, "t4").setup.dtype == "float16"


def test_the_older_release_gets_transformers_4_only_for_code_written_for_it(plan, tmp_path):
    def transformers(config):
        pins = plan(config, "rtx-2080ti", trust_remote_code=True).support.needs.pins
        return [pin.partition("==")[2][0] for pin in pins if pin.startswith("transformers")]

    assert transformers(LLAMA) == ["5"]
    (tmp_path / "modeling.py").touch()
    code = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    assert transformers(family("baichuan", "BaichuanForCausalLM", auto_map=code)) == ["4"]


def test_arm_gets_engines_that_have_cuda_there(plan, cause):
    grace = {"arch": "aarch64", "driver_cuda": (12, 8)}
    assert plan(LLAMA, "h100", machine=grace).support.needs.torch.index == "cu128"
    assert cause(LLAMA, "h100", machine=grace, backend="lmdeploy") == "device-unsupported"


def test_wsl_gets_pinned_memory(plan):
    envs = [plan(LLAMA, "rtx-4090", machine={"wsl": wsl}).preview().env for wsl in (True, False)]
    assert [env.get("VLLM_WSL2_ENABLE_PIN_MEMORY") for env in envs] == ["1", None]


def test_one_node_keeps_gloo_on_loopback(plan):
    envs = [plan(LLAMA, "a10", nodes=nodes).preview().env for nodes in (1, 2)]
    assert [env.get("GLOO_SOCKET_IFNAME") for env in envs] == ["lo", None]


def test_the_routes_that_we_pass_on_are_the_real_engines():
    recorded = json.loads((STAND_INS / "packages/vllm/recorded.json").read_text())
    assert Vllm.api.extra_routes <= set(recorded["routes"])


@pytest.mark.parametrize("backend", ["vllm", "lmdeploy"])
def test_wsl_leaves_less_than_nvml_says(plan, backend):
    free = plan(LLAMA, "rtx-4090", backend=backend).available
    said = []
    for wsl in (True, False):
        with pytest.raises(StokerError) as raised:
            plan(LLAMA, "rtx-4090", machine={"wsl": wsl}, backend=backend, cache_tokens=10**8)
        said.append(raised.value.message)
    assert f"{size(free - 700 * 2**20)} is free" in said[0]
    assert f"{size(free)} is free" in said[1]


def test_the_8_bit_cache_gets_attention_that_reads_it_without_a_toolkit(plan, cause):
    made = [plan(LLAMA, profile, cache_bits=8) for profile in ("h100", "rtx-4090")]
    assert [flag(each, "--kv-cache-dtype") for each in made] == ["fp8", "fp8"]
    assert [flag(each, "--attention-backend") for each in made] == [None, "TRITON_ATTN"]
    assert cause(LLAMA, "rtx-3090", cache_bits=8) == "quantization-unsupported"
