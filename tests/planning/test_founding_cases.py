"""Real models' configs at full size, from ../shared."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import ROOT, run, succeed
from support.models import fingerprint

import launcher
from launcher.hardware.profiles import load_profile, to_toml

pytestmark = pytest.mark.slow

# Layers that keep a cache, times the values that each keeps for a token, worked out from the papers.
CACHED_VALUES = {
    "OpenGVLab--InternVL2-4B": 32 * 2 * 3072,
    "Qwen--Qwen3-32B-FP8": 64 * 2 * 8 * 128,
    "THUDM--chatglm3-6b": 28 * 2 * 2 * 128,
    "TheBloke--Genz-70b-GPTQ": 80 * 2 * 8 * 128,
    "TheBloke--Llama-2-7B-AWQ": 32 * 2 * 4096,
    "WisdomShell--CodeShell-7B-Chat-int4": 42 * 2 * 8 * 128,
    "baichuan-inc--Baichuan2-13B-Chat": 40 * 2 * 5120,
    "deepseek-ai--DeepSeek-V2-Lite": 27 * (512 + 64),
    "facebook--opt-1.3b": 24 * 2 * 2048,
    "facebook--opt-350m": 24 * 2 * 1024,
    "google--gemma-3-4b-it": 34 * 2 * 4 * 256,
    "meta-llama--Meta-Llama-3.1-8B": 32 * 2 * 8 * 128,
    "mistralai--Mixtral-8x7B-v0.1": 32 * 2 * 8 * 128,
    "tiiuae--falcon-7b-instruct": 32 * 2 * 64,
}
TRUST = "--trust-remote-code"


def plan(model, profile, *arguments):
    return succeed("plan", model, "--profile", profile, *arguments)


def rejected(document):
    return {rejection["backend"]: rejection["cause"] for rejection in document["rejected"]}


@pytest.mark.parametrize("name", CACHED_VALUES)
def test_sizes(shared, hollow, name):
    layout = json.loads((shared / f"cases/layouts/{name}.json").read_text())
    model = launcher.plan(hollow(name), profile="h100:8", trust_remote_code=True).model
    assert model["weight_bytes"] == pytest.approx(layout["weight_bytes"], rel=0.001)
    assert model["parameters"] == pytest.approx(layout["parameters"], rel=0.001)
    assert model["kv_bytes_per_token"] == 2 * CACHED_VALUES[name]


def test_laptop(hollow, tmp_path):
    made = plan(hollow("opt-1.3b"), "rtx-3060-laptop")
    assert (made["device"], made["dtype"], rejected(made)["mii"]) == ("cuda", "float16", "toolkit-mismatch")
    assert "torch==2.10.0" in made["pins"]
    (tmp_path / "fixed.toml").write_text(
        to_toml(replace(load_profile("rtx-3060-laptop"), cuda_toolkit=(12, 1)))
    )
    assert (
        plan(hollow("opt-1.3b"), tmp_path / "fixed.toml", "--backend", "mii")["memory"]["total"] < 5.7 * 2**30
    )
    refused = run("plan", hollow("Mixtral"), "--profile", "rtx-3060-laptop", "--json")
    assert (refused.code, refused.error["cause"], "5.7 GiB is free" in refused.error["message"]) == (
        3,
        "out-of-memory",
        True,
    )


def test_2080_ti(hollow, home):
    internvl, profile = hollow("InternVL2"), ("--profile", "rtx-2080ti")
    assert run("plan", internvl, *profile, "--json").error["cause"] == "remote-code-required"
    assert plan(internvl, "rtx-2080ti", TRUST, "--backend", "lmdeploy")["dtype"] == "float16"
    made = plan(internvl, "rtx-2080ti", TRUST)
    assert (made["dtype"], made["quantization"], "text only" in str(made["changes"])) == (
        "float16",
        None,
        False,
    )
    assert (
        run(
            "plan", internvl, *profile, TRUST, "--backend", "lmdeploy", "--dtype", "bfloat16", "--json"
        ).error["cause"]
        == "dtype-unsupported"
    )
    assert "text only" in json.dumps(
        plan(internvl, "rtx-2080ti", TRUST, "--backend", "transformers")["changes"]
    )
    assert plan(hollow("gemma-3"), "rtx-2080ti")["dtype"] == "float32"

    before = fingerprint(internvl)
    prepared = succeed("prepare", internvl, *profile, TRUST)
    assert {
        change["what"]: change["to"]
        for change in prepared["changes"]
        if "." in change["what"] or "torch" in change["what"]
    } == {
        "torch_dtype": "float16",
        "llm_config.torch_dtype": "float16",
        "vision_config.torch_dtype": "float16",
        "llm_config.use_bfloat16": False,
        "vision_config.use_bfloat16": False,
        "llm_config.attn_implementation": "eager",
        "vision_config.use_flash_attn": False,
    }
    text = Path(prepared["path"], "config.json").read_text()
    assert ('"bfloat16"' in text, "flash_attention" in text, fingerprint(internvl)) == (False, False, before)


def test_3090(hollow):
    kept = plan(hollow("CodeShell"), "rtx-3090", TRUST)
    assert (kept["backend"], kept["quantization"]) == ("transformers", "4bit")
    widened = plan(hollow("CodeShell"), "rtx-3090", TRUST, "--backend", "tgi")
    assert (widened["quantization"], "dequantised" in json.dumps(widened["changes"])) == (None, True)
    assert plan(hollow("AWQ"), "rtx-3090")["backend"] == "vllm"
    llama = plan(hollow("Llama-3.1"), "rtx-3090", "--prefer", "quality")
    assert (llama["dtype"], llama["quantization"], llama["context"]) == ("bfloat16", None, 32768)


def test_ascend(hollow):
    old = plan(hollow("Baichuan2"), "ascend-910prob:8", TRUST)
    assert (old["backend"], old["device"], old["dtype"], rejected(old)["mindie"]) == (
        "transformers",
        "npu",
        "float16",
        "device-unsupported",
    )
    assert plan(hollow("Baichuan2"), "ascend-910b:8", TRUST)["backend"] == "mindie"


def test_the_examples_show_the_real_output(shared, engine_python):
    subprocess.run(
        [sys.executable, ROOT / "scripts/write_docs.py", "--check", "--cases", engine_python], check=True
    )
