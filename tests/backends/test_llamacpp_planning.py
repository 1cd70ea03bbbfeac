"""llama.cpp's plans: the user's own arguments, several cards, older builds, and odd GGUF headers."""

import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
from launcher.backends.llamacpp import LlamaCpp
from launcher.backends.llamacpp.install.binary import LlamaServer
from launcher.backends.llamacpp.sizing import layer_split
from support.commands import in_process
from support.models import EIGHT_B, SEVENTY_B, write_gguf, write_model

from launcher.config import load_settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan
from launcher.units import GIB, MIB

GEMMA = {
    **EIGHT_B,
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "head_dim": 128,
    "query_pre_attn_scalar": 128,
    "sliding_window": 1024,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    configs = {"8B": EIGHT_B, "70B": SEVENTY_B, "gemma": GEMMA}
    return {name: write_model(root / name, **config) for name, config in configs.items()}


def plan(model, flags="", profile="h100"):
    return in_process("plan", model, "--profile", profile, "--backend", "llamacpp", *flags.split())


def values(made, flag):
    return [value for word, value in pairwise(made["command"]) if word == flag]


def plan_of(model, environments=(), **flags):
    facts = gather_facts(str(model), load_settings({"backend": "llamacpp", **flags}), to_run=False)
    return make_plan(replace(facts, environments=environments))


def test_the_report_of_gemma_4_on_an_integrated_gpu(shared, tmp_path):
    case = shared / "cases/reports/llamacpp-890m-submit"
    subprocess.run([sys.executable, case.with_name("build.py"), case, tmp_path], check=True)
    made = plan(tmp_path, "--context 8192 --concurrency 1", case / "profile.toml")
    assert (made["device"], made["cache_bits"], made["memory"]["kv_cache"]) == ("rocm", 16, 1840 * MIB)


@pytest.mark.parametrize(
    ("flags", "expected", "left_out"),
    [
        ("-- -c 65536", {"context": 65536, "cache_tokens": 65536}, "--ctx-size"),
        ("-- -c 0", {"context": 131072, "cache_tokens": 131072}, "--ctx-size"),
        ("--context 4096 -- -c 65536", {"context": 4096, "cache_tokens": 65536}, "--ctx-size"),
        ("-- -c 65536 -np 4 -no-kvu", {"context": 16384, "concurrency": 4}, "--kv-unified"),
        ("-- -np 3", {"concurrency": 3}, "--parallel"),
        ("-- -ctk q8_0 -ctv q4_0", {"cache_bits": 8}, "--cache-type-v"),
        ("-- -ngl 23", {"cpu_layers": 10}, "--n-gpu-layers"),
        ("-- -ngl all", {"cpu_layers": 0}, "--n-gpu-layers"),
    ],
)
def test_the_users_arguments_are_planned_for_and_replace_ours(models, flags, expected, left_out):
    made = plan(models["8B"], flags)
    assert ({key: made[key] for key in expected}, left_out in made["command"]) == (expected, False)


@pytest.mark.parametrize(("flags", "layers"), [("--cpu-moe", 32), ("-ncmoe 5", 5)])
def test_experts_stay_where_the_user_puts_them(tmp_path, flags, layers):
    made = plan(write_gguf(tmp_path / "m.gguf", 8, expert_count=8), f"-- {flags}")
    assert (made["cpu_expert_layers"], values(made, "--n-cpu-moe")) == (layers, [])


@pytest.mark.parametrize("flags", ["-- -c 32k", "-- -ctk q3", "-- -ts a,b", "-- -ngl", "--concurrency 257"])
def test_what_the_engine_would_misread_or_die_of_is_refused(models, flags):
    assert plan(models["8B"], flags)["error"]["cause"] == "usage"


def test_arguments_that_move_memory_to_the_host(models):
    usual, moved, more = (
        plan(models["8B"], f"--cache-tokens 8192 -- {flags}")["memory"]
        for flags in ("-cram 0", "-cram 0 -nkvo", "-cram 100")
    )
    assert (usual["kv_cache"], moved["kv_cache"]) == (GIB, 0)
    assert (moved["host"] - usual["host"], more["host"] - usual["host"]) == (GIB, 100 * MIB)


def test_checkpoints_are_bounded_and_counted(models):
    ours, none = (plan(models["gemma"], f"--concurrency 2 -- {flags}") for flags in ("-ub 512", "-ctxcp 0"))
    (count,) = values(ours, "--ctx-checkpoints")
    one = 27 * 1024 * 4096  # sliding layers, tokens, and bytes for each
    assert ours["memory"]["host"] - none["memory"]["host"] == 2 * int(count) * one > 0


def test_several_cards_get_whole_layers_and_the_fullest_is_planned_for(models):
    flags = "--quantize 8bit --cache-tokens 8192 --devices 0,1,2"
    even, uneven = (plan(models["70B"], f"{flags} {more}", "h100:3") for more in ("", "-- -ts 2,1,1"))
    # The last card is the fullest: the output layer is larger than the others, and has no cache.
    assert (values(even, "--tensor-split"), even["memory"]["kv_cache"]) == (["27,27,27"], 26 * 32 * MIB)
    assert (values(uneven, "--tensor-split"), uneven["memory"]["kv_cache"]) == ([], 41 * 32 * MIB)
    assert layer_split.balanced([1, 1, 1, 1, 4, 4, 4], 2) == [5, 7]


@pytest.mark.parametrize("profile", ["cpu-16gb", "h100:2"])
def test_more_never_takes_less_memory(models, profile):
    made = plan_of(models["gemma"], profile=profile)
    base = replace(made.setup, devices=made.job.devices, context=1024, cache_size=0)
    tokens = range(300, 40000, 700)
    for name, sizes in {"context": tokens, "cache_size": tokens, "concurrency": range(1, 40)}.items():
        found = [LlamaCpp().memory(made.job, made.support, replace(base, **{name: n})) for n in sizes]
        assert all(less.total <= more.total for less, more in pairwise(found))


def test_each_build_gets_a_large_cache_only_if_it_can_limit_a_request(models, tmp_path):
    assert values(plan(models["8B"], "--context 4096 --from-source"), "--kv-unified-per-slot") == ["4096"]
    ready = plan(models["8B"], "--context 4096", "rtx-3090")
    assert values(ready, "--override-kv") == ["llama.context_length=int:4096"]
    assert ready["cache_tokens"] > 4096
    assert plan(models["8B"], "--context 4096 -- --rope-scale 2", "rtx-3090")["cache_tokens"] == 4096
    old = LlamaServer(tmp_path / "llama-server", flags=frozenset({"--kv-unified", "--override-kv"}))
    assert plan_of(models["8B"], (old,), profile="cpu-16gb", context=4096).setup.cache_tokens == 4096


def test_prediction_blocks_have_no_cache_but_count_as_layers_for_the_engine(tmp_path):
    model = write_gguf(tmp_path / "m.gguf", 30, block_count=33, nextn_predict_layers=1)
    made = plan(model, profile="rtx-3090")
    assert made["model"]["kv_bytes_per_token"] == 32 * 16384
    assert values(made, "--n-gpu-layers") == [str(34 - made["cpu_layers"])]


@pytest.mark.parametrize(
    "changes",
    [
        {"block_count": 0},
        {"block_count": 2**31},
        {"nextn_predict_layers": 40},
        {"embedding_length": "wide"},
        {"attention.head_count_kv": [8, 8]},
        {"attention.sliding_window_pattern": [1], "attention.sliding_window": 128},
    ],
)
def test_a_header_that_makes_no_sense_is_refused(tmp_path, changes):
    error = plan(write_gguf(tmp_path / "m.gguf", 1, **changes))["error"]
    assert (error["cause"], "GGUF header" in error["message"]) == ("config-invalid", True)
