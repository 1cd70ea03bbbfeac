"""With experts on the CPU, llama.cpp reads prompts in large steps, and the plan has room for their buffer."""

import os
import re
import subprocess

import pytest
from launcher.backends.llamacpp.sizing.memory import DEVICE_RUNTIME
from support.commands import TIMEOUT, in_process
from support.gguf_files import model_header, write_file
from support.vulkan import WITH_LAVAPIPE

from launcher.backend import EngineArguments
from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan
from launcher.units import MIB


def write_mixture(path, layers, experts, tokens):
    """With the widths of Qwen3-30B-A3B, and every tensor that the engine looks for."""
    hidden, width = 2048, 768
    keys = {"attention.head_count": 32, "attention.key_length": 128, "attention.value_length": 128}
    keys |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": width}
    keys |= {"feed_forward_length": 6144, "context_length": 32768, "tokenizer.ggml.model": "llama"}
    metadata, _ = model_header("qwen3moe", layers=layers, hidden=hidden, tokens=tokens, **keys)
    matrices = {"attn_q": (4096, hidden), "attn_k": (512, hidden), "attn_v": (512, hidden)}
    matrices |= {"attn_output": (hidden, 4096), "ffn_down_exps": (experts, hidden, width)}
    matrices |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, hidden))
    plain = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_q_norm": (128,), "attn_k_norm": (128,)}
    plain["ffn_gate_inp"] = (experts, hidden)
    tensors = {f"{name}.weight": ((tokens, hidden), "Q4_K") for name in ("token_embd", "output")}
    tensors["output_norm.weight"] = ((hidden,), "F32")
    for layer in range(layers):
        tensors |= {f"blk.{layer}.{name}.weight": (shape, "Q4_K") for name, shape in matrices.items()}
        tensors |= {f"blk.{layer}.{name}.weight": (shape, "F32") for name, shape in plain.items()}
    return write_file(path, metadata, tensors)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("models") / "mixture-Q4_K_M.gguf", 48, 128, 151936)


def plan(model, profile, *arguments):
    made = in_process("plan", model, "--profile", profile, *arguments)
    assert "error" not in made, made
    return made, EngineArguments(tuple(made["command"]))


def test_experts_on_the_cpu_get_a_large_step_and_room_for_it(mixture):
    ours, flags = plan(mixture, "rtx-2080ti")
    small, given = plan(mixture, "rtx-2080ti", "--", "-ub", "512")
    assert (flags.text("--ubatch-size"), given.text("--ubatch-size")) == ("2048", None)
    assert 0 < small["cpu_expert_layers"] <= ours["cpu_expert_layers"] <= small["cpu_expert_layers"] + 6
    assert ours["memory"]["overhead"] > small["memory"]["overhead"] + 200 * MIB
    assert (ours["context"], ours["cpu_layers"]) == (small["context"], 0)


def test_a_model_that_fits_keeps_the_engines_step(mixture):
    assert not plan(mixture, "rtx-5090")[1].has("--ubatch-size", "--batch-size")


def test_the_users_own_step_is_budgeted_and_gets_a_batch_as_large(mixture):
    usual, _ = plan(mixture, "rtx-2080ti")
    large, flags = plan(mixture, "rtx-2080ti", "--", "-ub", "4096")
    capped, _ = plan(mixture, "rtx-2080ti", "--", "-ub", "4096", "-b", "512")
    assert flags.text("--batch-size") == "4096"
    assert large["memory"]["overhead"] > usual["memory"]["overhead"] > capped["memory"]["overhead"]


@pytest.mark.slow
@pytest.mark.parametrize("step", [512, 2048])
def test_the_card_needs_no_larger_buffer_than_was_planned(vulkan_server, tmp_path, step):
    """With few tokens, since this older build has logits for a whole step."""
    model = write_mixture(tmp_path / "mixture-Q4_K_M.gguf", 4, 128, 8192)
    flags = ["--cpu-moe", "-c", "8192", "-np", "1", "-ub", str(step)]
    command = [
        vulkan_server.with_name("llama-fit-params"),
        "-m",
        model,
        "--fit-print",
        "on",
        "-fa",
        "on",
        *flags,
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT, env=os.environ | WITH_LAVAPIPE
    )
    found = re.search(r"^Vulkan0 \d+ \d+ (\d+)", result.stdout, re.M)
    assert found, result.stderr[-3000:]
    made, _ = plan(model, "rx-7900xtx", "--no-speculation", "--", *flags)
    assert 1 <= (made["memory"]["overhead"] - DEVICE_RUNTIME) / MIB / int(found[1]) <= 1.6


@pytest.mark.slow
def test_our_build_has_no_logits_for_a_whole_step(llama_server, spawn, tmp_path):
    """They would take 1.2 GiB."""
    model = write_mixture(tmp_path / "mixture-Q4_K_M.gguf", 2, 16, 151936)
    made, _ = plan(
        model, "rx-7900xtx", "--context", "8192", "--cache-tokens", "8192", "--", "--cpu-moe", "-ub", "2048"
    )
    flags = "-c 8192 -np 8 -kvu -ub 2048 --spec-type ngram-simple --port 0 --log-verbosity 4".split()
    with spawn(llama_server, "-m", model, *flags, stderr=subprocess.PIPE, text=True).stderr as lines:
        found = next(filter(None, (re.search(r"compute buffer size = +([\d.]+)", line) for line in lines)))
    print("COMPUTE", found[1], (made["memory"]["overhead"] - DEVICE_RUNTIME) / MIB)
    assert 1 <= (made["memory"]["overhead"] - DEVICE_RUNTIME) / MIB / float(found[1]) <= 1.8


@pytest.mark.parametrize(
    ("profile", "arguments", "spins"),
    [("cpu-16gb", ("-t", "3"), "3000"), ("rtx-5090", (), None), ("apple-m4-48gb", (), None)],
)
def test_threads_on_a_cpu_soon_stop_spinning(tmp_path, monkeypatch, profile, arguments, spins):
    model = write_mixture(tmp_path / "mixture-Q4_K_M.gguf", 4, 16, 8192)
    settings = Settings(profile=profile, engine_args=arguments)
    made = make_plan(gather_facts(str(model), settings, to_run=False))
    assert made.preview().env.get("GOMP_SPINCOUNT") == spins
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert "GOMP_SPINCOUNT" not in made.preview().env
