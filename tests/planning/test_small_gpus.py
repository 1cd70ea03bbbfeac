"""Large models on the GPUs that people have: the order of compromises, and the reports in ../shared."""

import json
import shlex
import subprocess
import sys

import pytest
from support.commands import in_process
from support.models import EIGHT_B, SEVENTY_B, write_gguf, write_model, write_safetensors

from launcher.hardware.profiles import built_in
from launcher.units import GIB


def plan(*arguments):
    return in_process("plan", *arguments)


def card(folder, free, memory="64 GiB", more=""):
    """A server's card, of which fitting may take all that is free."""
    accelerator = f'kind = "vulkan"\nname = "Server GPU"\nmemory = "{free}"\nmemory_free = "{free}"\n{more}'
    (folder / "card.toml").write_text(f'cores = 8\nmemory = "{memory}"\n[[accelerator]]\n{accelerator}')
    return "--profile", folder / "card.toml"


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "8B", **EIGHT_B)


@pytest.mark.slow
def test_each_step_down_is_taken_only_when_the_last_is_not_enough(eight, tmp_path):
    plans = [plan(eight, *card(tmp_path, f"{free} MiB")) for free in range(17000, 4000, -200)]
    steps = [
        (made["quantization"], made["cache_bits"], made["context"] >= 8192, made["cpu_layers"] > 0)
        for made in plans
    ]
    usable = [
        (bits, cache, True, False) for bits in (None, "8bit", "6bit", "5bit", "4bit") for cache in (16, 8)
    ]
    assert list(dict.fromkeys(steps)) == [*usable, ("4bit", 8, False, False), ("4bit", 8, True, True)]
    for made in plans:
        listed = {change["what"] for change in made["changes"]}
        assert ("cache" in listed, "quantization" in listed) == (
            made["cache_bits"] == 8,
            bool(made["quantization"]),
        )


def test_what_the_user_set_is_kept(eight, tmp_path):
    machine = card(tmp_path, "9000 MiB")
    keys = ("quantization", "cache_bits")
    assert [plan(eight, *machine)[key] for key in keys] == ["6bit", 16]
    assert [plan(eight, *machine, "--context", "2048")[key] for key in keys] == ["8bit", 16]
    made = plan(eight, *machine, "--quantize", "8bit", "--cache-bits", "16")
    assert ([made[key] for key in keys], made["context"] < 8192) == (["8bit", 16], True)
    assert plan(eight, *machine, "--quantize", "8bit", "--strict")["cache_bits"] == 16
    assert plan(eight, *machine, "--strict")["error"]["cause"] == "out-of-memory"
    assert "8 or 16" in plan(eight, "--cache-bits", "4")["error"]["fix"]


def test_a_quantised_checkpoint_is_requantised_only_as_a_last_step(tmp_path):
    config = {"quantization_config": {"quant_method": "gptq", "bits": 8}, "torch_dtype": "float16"}
    model = write_model(tmp_path / "gptq", **(EIGHT_B | config))
    assert plan(model, "--profile", "rtx-3090")["quantization"] == "gptq"
    assert plan(model, "--profile", "rtx-4060-laptop")["quantization"] == "5bit"
    assert not plan(model, "--profile", "rtx-4060-laptop", "--strict")["ok"]


def test_a_shared_pool_is_counted_once(eight, tmp_path):
    apart, shared = (
        plan(eight, *card(tmp_path, "10 GiB", "10 GiB", f"integrated = {value}"))["memory"]
        for value in ("false", "true")
    )
    assert shared["total"] + shared["host"] <= 0.85 * 10 * GIB < apart["total"] + apart["host"]


def test_a_conversion_that_would_not_fit_in_memory_is_refused(eight, tmp_path):
    made = plan(eight, "--profile", "rtx-3060-laptop")
    assert made["conversion"]["disk"] < made["model"]["weight_bytes"]
    assert "Converting" in plan(eight, *card(tmp_path, "6 GiB", "4 GiB"))["error"]["message"]


def test_of_several_gguf_files_the_best_with_a_usable_context_is_taken(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for kind, gibibytes in {"F16": 15, "Q8_0": 8, "Q4_K_M": 4.6, "Q2_K": 3}.items():
        write_gguf(folder / f"model-{kind}.gguf", gibibytes, **{"attention.head_count_kv": 8})
    taken = [plan(folder, *card(tmp_path, f"{free} MiB")) for free in (10100, 9200, 5700, 4500, 3100)]
    assert [made["quantization"] for made in taken] == ["Q8_0", "Q4_K_M", "Q4_K_M", "Q2_K", "Q4_K_M"]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 12], ids=["70B", "690B"])
def test_every_refusal_for_memory_names_a_way_out(tmp_path, factor):
    width = factor * SEVENTY_B["intermediate_size"]
    model = write_model(tmp_path / "large", **(SEVENTY_B | {"intermediate_size": width}))
    errors = [made["error"] for name in built_in() if not (made := plan(model, "--profile", name))["ok"]]
    commands = {error["commands"][0] for error in errors if "out-of-memory" in error["cause"]}
    assert commands
    assert all(in_process(*shlex.split(command)[1:])["ok"] for command in commands)


@pytest.mark.parametrize(
    ("tensors", "files", "name"),
    [
        ({"a.weight": ("U32", [64, 8]), "a.scales": ("F16", [64, 1])}, {}, "for MLX"),
        ({"a.weight": ("I8", [64, 64]), "a.weight_scale": ("F16", [64])}, {}, "a.weight is stored as I8"),
        ({"a.weight": ("F8_E4M3", [64, 64])}, {"hf_quant_config.json": "{}"}, "for ModelOpt"),
        ({"a.encoded_exponent": ("U8", [2**20])}, {}, "does not know"),
        ({"a.weight._data": ("U8", [64, 32])}, {"quantization_map.json": "{}"}, "for Quanto"),
    ],
)
def test_an_unknown_quantisation_is_refused_by_name(tmp_path, tensors, files, name):
    write_safetensors(write_model(tmp_path) / "model.safetensors", tensors)
    for file, text in {**files, "README.md": "---\nbase_model:\n- org/original\n---"}.items():
        (tmp_path / file).write_text(text)
    error = plan(tmp_path, "--profile", "h100", "--force")["error"]
    assert (name in error["message"], "org/original" in error["fix"]) == (True, True)


def test_a_stray_projector_is_not_attached(tmp_path):
    (tmp_path / "mmproj-F16.gguf").write_bytes(bytes(64))
    assert "--mmproj" not in plan(write_gguf(tmp_path / "text.gguf", 1), "--profile", "t4")["command"]


def test_masks_and_a_leftover_description_are_not_quantisation(tmp_path):
    tensors = {"a.weight": ("F16", [64, 64]), "attn.bias": ("U8", [1, 1, 64, 64])}
    write_safetensors(write_model(tmp_path) / "model.safetensors", tensors)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert plan(tmp_path, "--profile", "h100")["quantization"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "profile", "context"),
    [
        ("meta-llama--Llama-3.1-8B-Instruct", "rtx-3060-laptop", 4096),
        ("meta-llama--Llama-3.1-8B-Instruct", "apple-m2-16gb", 8192),
        ("Qwen--Qwen3-30B-A3B", "rtx-3090", 16384),
        ("Qwen--Qwen2.5-32B", "rtx-3090", 8192),
        ("Qwen3-32B-FP8", "rtx-3090", 8192),
        ("mistralai--Mixtral-8x7B-v0.1", "rtx-3090", 4096),
    ],
)
def test_popular_models_get_the_gpu(shared, request, tmp_path, name, profile, context):
    if "--" in name:
        subprocess.run(
            [sys.executable, shared / "measured/score.py", "build", name, "16", tmp_path], check=True
        )
    made = plan(tmp_path if "--" in name else request.getfixturevalue("hollow")(name), "--profile", profile)
    assert (made["device"] != "cpu", made["context"] >= context, made["cpu_layers"]) == (True, True, 0)
    assert (made["cpu_expert_layers"] > 0) == ("Mixtral" in name)


@pytest.fixture
def report(shared, tmp_path):
    def build(case, more=""):
        folder = shared / "cases/reports" / case
        subprocess.run([sys.executable, folder.with_name("build.py"), folder, tmp_path / "model"], check=True)
        (tmp_path / "profile.toml").write_text((folder / "profile.toml").read_text() + more)
        return plan(tmp_path / "model", "--profile", tmp_path / "profile.toml")

    return build


@pytest.mark.parametrize(
    ("case", "device", "build"),
    [
        ("ollama-1060-ptx", "cuda", "conda-forge's llama.cpp for CUDA"),
        ("llamacpp-arc-sycl-kernel", "vulkan", "Vulkan"),
        ("llamacpp-gfx1032", "rocm", "Vulkan"),
        ("jetson-nvml-assert", "cuda", "built for CUDA 12.6 ("),
        ("ollama-jetson-nvmap", "cuda", "built for CUDA 12.6 ("),
        ("vllm-gemma4-turing", "cuda", "built for CUDA"),
    ],
)
def test_reports_that_call_for_llamacpp(report, case, device, build):
    arc = '\n[[accelerator]]\nkind = "intel"\nname = "Intel Arc A770"\nmemory = "16 GiB"\n'
    made = report(case, arc if device == "vulkan" else "")
    assert (made["backend"], made["device"], build in made["install"][0]["what"]) == (
        "llamacpp",
        device,
        True,
    )
    assert "rocm7" not in json.dumps(made["install"])
    if "jetson" in case:
        assert made["memory"]["total"] + made["memory"]["host"] <= 6 * GIB


def test_the_report_of_an_mlx_checkpoint(report):
    refusal = report("sglang-mlx-checkpoint")
    assert ("MLX" in refusal["error"]["message"], "GGUF" in refusal["error"]["fix"]) == (True, True)
    assert refusal["model"]["parameters"] == pytest.approx(30.5e9, rel=0.01)
