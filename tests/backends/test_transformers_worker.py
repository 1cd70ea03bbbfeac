"""The transformers worker's cache and memory, on small random models in the real transformers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launcher.backends.transformers import PROCESS
from support.commands import in_process
from support.engines import in_torch
from support.models import EIGHT_B, write_model
from support.real_shapes import shape

from launcher.workers.transformers_engine.extents import Extents


def small(kind, layers=4, **more):
    ends = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return shape(kind, layers, 128, 4, 2, 512, 1000, 8192, **{"dtype": "float32", **ends, **more})


def in_worker(python, function, *arguments):
    return in_torch(python, function, *arguments, tools="worker_tools.py")


def plan(folder, *flags, profile="cpu-16gb"):
    return in_process("plan", folder, "--backend", "transformers", "--profile", profile, *flags)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 90)), max_size=60))
def test_runs_of_slots_never_overlap_and_can_fill_the_cache(steps):
    extents, lengths = Extents(200), {}
    for sequence_id, more in steps:
        if not (more := min(more, 200 - sum(lengths.values()))):
            lengths.pop(sequence_id, None)
            extents.slots.pop(sequence_id, None)
            continue
        lengths[sequence_id] = lengths.get(sequence_id, 0) + more
        extents.grow({sequence_id: lengths[sequence_id]})
        slots = [slot for run in extents.slots.values() for slot in run]
        assert (slots, len(slots), extents.end <= 200) == (sorted(set(slots)), sum(lengths.values()), True)


def test_joining_moving_and_leaving_change_no_logits(engine_python):
    config = small("qwen2", 2, use_sliding_window=True, sliding_window=24, max_window_layers=1)
    assert in_worker(engine_python, "worst_error_in_a_crowd", config, 400) < 1e-4


def test_a_lone_request_reads_and_touches_only_its_own_part_of_a_large_cache(engine_python):
    found = in_worker(engine_python, "lone_request", small("llama"), 2**20)  # 2 GiB
    assert (found["slots"], found["bytes"] < 2**28) == (341, True)


def test_a_model_on_two_devices(engine_python):
    assert in_worker(engine_python, "logits_on_two_devices", small("llama")) == ["meta", 2, 1000]


KINDS = {
    "dense": small("llama"),
    "mixture": small("olmoe", num_experts=8, num_experts_per_tok=4),
    "latent": small(
        "deepseek_v3", kv_lora_rank=32, q_lora_rank=32, first_k_dense_replace=4, n_routed_experts=0
    )
    | {"num_key_value_heads": 4},
    "plain attention": small("gemma2", 2, head_dim=32, sliding_window=64, dtype="bfloat16"),
    "sliding, alone": small(
        "mistral", 16, sliding_window=64, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
    )
    | {"num_key_value_heads": 4},
    "delta rule": small("qwen3_5_text", head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4)
    | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "mamba 2": small("bamba", 2, mamba_n_heads=4, mamba_d_head=64, mamba_d_state=128, attn_layer_indices=[1]),
}


def test_the_plan_covers_what_each_kind_of_layer_allocates(engine_python, home, tmp_path):
    context, cache = 1024, 16384
    measured = in_worker(engine_python, "peaks", [[config, context, cache] for config in KINDS.values()])
    ratios, profile = {}, tmp_path / "cpu.toml"
    profile.write_text('cores = 2\nmemory = "16 GiB"\ncpu_flags = ["avx2", "avx512_bf16"]')
    for (name, config), (is_batched, peak) in zip(KINDS.items(), measured, strict=True):
        folder = write_model(tmp_path / name)
        (folder / "config.json").write_text(json.dumps(config))
        sizes = ("--context", context, "--cache-tokens", cache if is_batched else context)
        made = plan(folder, *sizes, "--dtype", config["dtype"], profile=profile)
        assert ("--serial" not in made["command"]) == is_batched, name
        ratios[name] = (made["memory"]["kv_cache"] + made["memory"]["overhead"] - PROCESS) / peak
    assert all(1 <= ratio < 2 for ratio in ratios.values()), ratios


@pytest.mark.parametrize("flag", ["--context", "--cache-tokens", "--concurrency"])
def test_memory_grows_with_each_setting(home, tmp_path, flag):
    folder = write_model(tmp_path / "model", **EIGHT_B)
    base = {"--context": 512, "--cache-tokens": 4096, "--concurrency": 2}
    settings = [base | {flag: base[flag] * times} for times in (1, 2, 8)]
    totals = [plan(folder, *sum(each.items(), ()), profile="h100")["memory"]["total"] for each in settings]
    assert totals == sorted(set(totals))
