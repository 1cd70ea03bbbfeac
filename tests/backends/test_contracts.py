"""The real lmdeploy and MII, at the product's own pins, judge the commands and verdicts for real cards."""

import json
import os
import subprocess
from dataclasses import replace

import pytest
from launcher.backends.lmdeploy import parsers
from support.commands import SERVE, TIMEOUT, succeed
from support.contracts import ask, real_engine, resolve
from support.engines import cached_environment, site_packages
from support.gpu_engines import as_installed
from support.models import OPT_1_3B, SEVEN_B, write_model, write_thinking_model

import launcher
from launcher.backend import Site
from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.hardware.profiles import load_profile, to_toml
from launcher.planning.planner import make_plan

pytestmark = pytest.mark.slow

QWEN = {
    **SEVEN_B,
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "chat_template": "<tool_call>",
    "num_hidden_layers": 2,
}


@pytest.fixture(scope="module")
def with_toolkit(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "toolkit.toml"
    path.write_text(to_toml(replace(load_profile("rtx-3060-laptop"), cuda_toolkit=(12, 1))))
    return str(path)


def our_verdict(folder, backend, profile):
    try:
        return bool(launcher.plan(folder, backend=backend, profile=profile, trust_remote_code=True))
    except launcher.StokerError as error:
        return error.cause not in ("architecture-unsupported", "quantization-unsupported")


@pytest.mark.parametrize(
    ("backend", "profile", "cuda"),
    [
        ("transformers", "rtx-3060-laptop", "12"),
        ("transformers", "h100", "13"),
        ("vllm", "rtx-3060-laptop", "12"),
        ("vllm", "h100", "13"),
        ("lmdeploy", "h100", "12"),
        ("mii", None, "12"),
    ],
)
def test_the_pins_resolve_to_a_cuda_that_the_driver_runs(tmp_path, with_toolkit, backend, profile, cuda):
    model = write_model(tmp_path, torch_dtype="float16", hidden_size=256, vocab_size=128)
    resolved = resolve(launcher.plan(model, backend=backend, profile=profile or with_toolkit))
    assert [pin.partition("==")[2][:2] for pin in resolved if pin.startswith("nvidia-cuda-runtime")] == [cuda]


def test_lmdeploy(engine_python, tmp_path):
    folder = write_thinking_model(tmp_path, **QWEN)
    plan = launcher.plan(folder, backend="lmdeploy", profile="rtx-2080ti:2", devices=(0, 1))
    succeed("prepare", folder, "--backend", "lmdeploy", "--profile", "rtx-2080ti:2")
    python = real_engine("lmdeploy", plan, engine_python)
    parsed, dtype = ask(
        python, ["lmdeploy_parses", plan.command], ["lmdeploy_dtype", folder, plan.dtype, (7, 5)]
    )
    assert parsed.pop("num_gpu_blocks") * parsed.pop("block_size") > plan.context
    expected = {
        "class": "PytorchEngineConfig",
        "dtype": "float16",
        "session_len": 4096,
        "tp": 2,
        "server_name": "127.0.0.1",
        "api_keys": ["secret"],
        "tool_call_parser": "qwen",
        "reasoning_parser": "default",
    }
    assert (parsed, dtype) == (expected, "torch.float16")
    sources = "".join(
        path.read_text() for path in site_packages(python).glob("lmdeploy/serve/parsers/tool_parser/*.py")
    )
    assert [
        name
        for name in (*parsers.TOOL_PARSERS.values(), *parsers.TOOL_PARSERS_BY_TYPE.values())
        if f"'{name}'" not in sources
    ] == []


def test_gpt_osss_vocabulary_comes_from_its_own_tokenizer(engine_python, home, tmp_path):
    """The Hub's tokenizer is out of reach, so one is made of the vocabulary that another library bundles."""
    config = {
        **SEVEN_B,
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "num_hidden_layers": 2,
        "vocab_size": 201088,
    }
    model = write_model(tmp_path / "model", **config)
    bundled = cached_environment("oss-harmony", ["oss-harmony==0.0.12"])
    (site_packages(bundled) / "torch.pth").write_text(str(site_packages(engine_python)))
    (tokens,) = ask(bundled, ["write_harmony_tokenizer", model])
    plan = make_plan(
        gather_facts(str(model), Settings(backend="vllm", profile="h100", home=home), to_run=False)
    )
    plan.backend.before_start(plan.job, plan.support, plan.setup, Site(None, model, "m", 0, "", tmp_path))
    cache = plan.preview().env["TIKTOKEN_RS_CACHE_DIR"]
    assert ask(as_installed("lmdeploy", engine_python), ["harmony_encodes", cache]) == [tokens]


def test_lmdeploy_agrees_on_the_shared_configs(engine_python, shared, hollow, tmp_path):
    python = real_engine(
        "lmdeploy",
        launcher.plan(write_model(tmp_path, **QWEN), backend="lmdeploy", profile="h100"),
        engine_python,
    )
    paths = sorted(shared.glob("cases/configs/*.json"))
    (theirs,) = ask(python, ["lmdeploy_accepts", [json.loads(path.read_text()) for path in paths]])
    assert {path.stem: our_verdict(hollow(path.stem), "lmdeploy", "h100:8") for path in paths} == dict(
        zip((path.stem for path in paths), theirs, strict=True)
    )


@pytest.fixture(scope="module")
def mii(engine_python, with_toolkit, tmp_path_factory):
    plan = launcher.plan(
        write_model(tmp_path_factory.mktemp("opt"), **OPT_1_3B), backend="mii", profile=with_toolkit
    )
    return plan, real_engine("mii", plan, engine_python)


def test_mii_takes_the_planned_cache(mii):
    plan, python = mii
    (parsed,) = ask(python, ["mii_parses", plan.command])
    assert (parsed["mode"], parsed["context"], parsed["blocks"] * 24 * 2**20) == (
        "allocate",
        2048,
        plan.memory["kv_cache"],
    )
    assert parsed["atoms"] >= 7 + 4  # Seven replies, and a piece of a prompt in blocks of 64.


def test_mii_agrees_on_the_shared_configs(mii, shared, hollow, with_toolkit):
    names = [path.stem for path in sorted(shared.glob("cases/configs/*.json"))]
    (theirs,) = ask(mii[1], ["mii_accepts", list(map(hollow, names))])
    disagreed = [
        name
        for name, accepted in zip(names, theirs, strict=True)
        if our_verdict(hollow(name), "mii", with_toolkit) != accepted
    ]
    # It finds these out only on the GPU: it has no loader for their weights, and refuses scaled RoPE there.
    assert disagreed == [
        "TheBloke--Genz-70b-GPTQ",
        "TheBloke--Llama-2-7B-AWQ",
        "meta-llama--Meta-Llama-3.1-8B",
    ]
    assert all(theirs[names.index(name)] for name in disagreed)


def test_deepspeeds_builder_gets_past_a_stale_lock_under_the_guard(mii, home, tmp_path):
    lock = tmp_path / "ragged_device_ops/lock"
    lock.parent.mkdir()
    lock.touch()
    program = "from deepspeed.ops.op_builder.ragged_ops import RaggedOpsBuilder; RaggedOpsBuilder().load()"
    # A compiler that fails at once: these are CUDA kernels, and all that matters is that the build is reached.
    env = {
        "TORCH_EXTENSIONS_DIR": str(tmp_path),
        "PATH": f"{mii[1].parent}:/usr/bin:/bin",
        "PYTORCH_NVCC": "false",
        "CXX": "false",
        "TORCH_NO_COMPILER_WRAPPER": "1",
    }
    result = subprocess.run(
        [SERVE, "guard", "--", mii[1], "-c", program],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert "Cleared a build lock" in result.stderr
    assert "_write_ninja_file_and_build_library" in result.stderr, result.stderr[-2000:]
