"""The transformers worker's cache and memory, on small random models in the real transformers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launcher.backends.transformers import PROCESS
from launcher.backends.transformers.workers.batching.extents import Extents
from launcher.backends.transformers.workers.batching.prefixes import IdlePrefixes, common_length
from support.commands import in_process
from support.engines import in_torch
from support.models import EIGHT_B, write_model
from support.real_shapes import shape


def small(kind, layers=4, **more):
    ends = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return shape(kind, layers, 128, 4, 2, 512, 1000, 8192, **{"dtype": "float32", **ends, **more})


def in_worker(python, function, *arguments):
    return in_torch(python, function, *arguments, tools="worker_tools.py")


def plan(folder, *flags, profile="cpu-16gb"):
    return in_process("plan", folder, "--backend", "transformers", "--profile", profile, *flags)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-60, 90)), max_size=60))
def test_runs_of_slots_keep_their_contents_and_can_fill_the_cache(steps):
    extents, lengths, cache = Extents(200), dict.fromkeys(range(6), 0), [None] * 200
    for sequence_id, more in steps:
        length = max(0, lengths[sequence_id] + min(more, 200 - sum(lengths.values())))
        if length <= lengths[sequence_id]:
            extents.cut(sequence_id, length)
        else:
            for old, new in extents.grow(sequence_id, length):
                cache[new.start : new.stop] = cache[old.start : old.stop]
            for position, slot in enumerate(extents.slots[sequence_id]):
                cache[slot] = sequence_id, position
        lengths[sequence_id] = length
        for key, length in lengths.items():
            assert [cache[slot] for slot in extents.slots.get(key, ())] == [(key, n) for n in range(length)]


def test_growing_in_a_full_cache_moves_far_less_than_attention_reads():
    extents, moved, read = Extents(32000), 0, 0
    idle = IdlePrefixes(extents.cut)
    for first in range(0, 160, 4):
        for length in range(400, 600):
            idle.shrink_to(28000 - 4 * length)
            for sequence_id in range(first, first + 4):
                moved += sum(len(old) for old, _ in extents.grow(sequence_id, length))
                read += length
        for sequence_id in range(first, first + 4):
            idle.add(sequence_id, [sequence_id] * length)
    assert moved < read / 50


@given(*[st.lists(st.integers(0, 1), max_size=5)] * 2, st.integers(0, 300))
def test_the_common_length_of_two_prompts(one, other, shared):
    one, other = [7] * shared + one, [7] * shared + other
    same = [length for length in range(len(one) + 1) if one[:length] == other[:length]]
    assert common_length(one, other) == max(same)


SLIDING = small("qwen2", 2, use_sliding_window=True, sliding_window=24, max_window_layers=1)
HYBRID = small("lfm2", 2, layer_types=["conv", "full_attention"], initializer_range=0.1)
RESCALED = small("llama", 2, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
GEMMA_27B = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": shape(
        "gemma3_text", 62, 5376, 32, 16, 21504, 262208, 131072, head_dim=128, sliding_window=1024
    ),
}
ALONE = {
    "plain": ([small("llama", 2)], [0, 43, 30, 0]),
    "sliding": ([SLIDING], [0, 43, 0, 0]),
    "hybrid": ([HYBRID], [0, 43, 0, 0]),
    "forgetful": ([HYBRID, True], [0, 0, 0, 0]),
    "rescaled": ([RESCALED | {"max_position_embeddings": 45}], [0, 0, 0, 0]),
}


@pytest.fixture(scope="module")
def found(engine_python):
    calls = {
        "reading": ("reading", small("llama"), 2**20),  # 2 GiB
        "two devices": ("logits_on_two_devices", small("llama")),
        "threads": ("threads_on_one_core", small("llama", 1)),
        "leaving": ("leaving", HYBRID),
        "kernel": ("kernel_between_steps", small("llama", 1)),
        "tiles": ("widened_tiles",),
        "split": ("split_in_three", GEMMA_27B),
        "loaded": ("loaded_by_our_map", small("llama")),
        "savings": ("savings", small("llama", 2)),
        **{
            f"crowd {seed}": ("crowd", SLIDING | {"tie_word_embeddings": False}, 400, seed) for seed in (0, 1)
        },
        **{name: ("turns_alone", *arguments) for name, (arguments, _) in ALONE.items()},
        "widened": ("widened", small("qwen2", 2, initializer_range=0.1)),
    }
    return in_worker(engine_python, "several", calls)


@pytest.mark.parametrize("seed", [0, 1])
def test_reusing_moving_failing_and_leaving_change_no_answer(found, seed):
    expected = {"error": pytest.approx(0, abs=1e-4), "only the poisoned failed": True, "reused": True}
    assert found[f"crowd {seed}"] == expected


def test_a_shared_prefix_is_computed_once_and_kept_until_its_room_is_needed(found):
    assert found["savings"] == {  # the tokens computed, then each request's cached tokens
        "together": [300 + 2 * 6, 0, 300],
        "afterwards": [6, 300],
        "later turn": [3, 306],
        "scored": [303, 0],
        "used last": [1, 399],
        "used first": [200, 200],
        "whole cache": [1023, 0],
        "after a NaN": [0],
    }


def test_a_token_reads_only_its_own_sequence_and_the_rest_of_a_large_cache_is_not_touched(found):
    # The three short ones share a call, each padded to the longest of them. One of 1500 tokens is idle.
    assert (found["reading"]["slots"], found["reading"]["bytes"] < 2**28) == ([3 * 41, 301, 1001], True)


@pytest.mark.parametrize("kind", ALONE)
def test_one_at_a_time_the_last_conversation_goes_on_where_that_is_safe(found, kind):
    *cached, is_right = found[kind]
    assert (cached, is_right or kind == "rescaled") == (ALONE[kind][1], True)


def test_a_prompt_is_read_no_further_once_its_client_has_left(found):
    assert found["leaving"] == [2, True]


def test_the_kernel_for_single_tokens_is_not_left_on_for_the_vision_encoder(found):
    assert found["kernel"] == [False, True]


def test_float16_attention_is_computed_in_float32_by_both_runners(found):
    assert found["widened"] == [["torch.float32", pytest.approx(0, abs=0.03)]] * 2


def test_the_tiles_of_an_image_are_widened_one_at_a_time(found):
    assert found["tiles"] == [["torch.float32"] * 3, pytest.approx(0, abs=0.002)]


def test_threads_that_wait_for_a_core_are_dropped(found):
    assert found["threads"] == 1


def test_no_device_gets_more_than_one_layer_beyond_its_share(found):
    excess, is_tied = found["split"]
    assert (0 <= excess <= 1, is_tied, found["loaded"]) == (True, True, [[0, 1], True])


def test_a_model_on_two_devices(found):
    assert found["two devices"] == ["meta", 2, 1000]


KINDS = {
    "dense": small("llama"),
    "widened": small("llama", 8, dtype="float16"),
    "mixture": small("olmoe", num_experts=8, num_experts_per_tok=4),
    "latent": small(
        "deepseek_v3", kv_lora_rank=32, q_lora_rank=32, first_k_dense_replace=4, n_routed_experts=0
    )
    | {"num_key_value_heads": 4},
    "plain attention": small(
        "gpt_oss", 2, head_dim=32, sliding_window=64, num_local_experts=4, num_experts_per_tok=2
    ),
    "sliding, alone": small(
        "mistral", 16, sliding_window=64, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
    )
    | {"num_key_value_heads": 4},
    "delta rule": small("qwen3_5_text", head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4)
    | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "mamba 1": small(
        "jamba", 2, attn_layer_period=2, attn_layer_offset=1, num_experts=1, num_experts_per_tok=1
    ),
    "mamba 2": small("bamba", 2, mamba_n_heads=4, mamba_d_head=64, mamba_d_state=128, attn_layer_indices=[1]),
}


def test_the_plan_covers_what_each_kind_of_layer_allocates(engine_python, home, tmp_path):
    context, cache = 1024, 16384
    plans, profile = {}, tmp_path / "cpu.toml"
    profile.write_text('cores = 2\nmemory = "16 GiB"\ncpu_flags = ["avx2", "avx512_bf16"]')
    for name, config in KINDS.items():
        folder = write_model(tmp_path / name)
        (folder / "config.json").write_text(json.dumps(config))
        flags = ("--context", context, "--dtype", config["dtype"])
        plans[name] = plan(folder, *flags, "--cache-tokens", cache, profile=profile)
        if not plans[name]["ok"]:  # It is not batched.
            plans[name] = plan(folder, *flags, profile=profile)
    cases = [[KINDS[name], context, cache, "--in-chunks" in made["command"]] for name, made in plans.items()]
    ratios = {}
    for (name, made), (is_batched, peak) in zip(
        plans.items(), in_worker(engine_python, "peaks", cases), strict=True
    ):
        assert ("--serial" not in made["command"]) == is_batched, name
        ratios[name] = (made["memory"]["kv_cache"] + made["memory"]["overhead"] - PROCESS) / peak
    in_chunks = {name for name, made in plans.items() if "--in-chunks" in made["command"]}
    assert in_chunks == {"plain attention", "delta rule", "mamba 2"}
    most = dict.fromkeys(KINDS, 2) | {"plain attention": 3, "mamba 1": 3}
    assert all(1 <= ratio < most[name] for name, ratio in ratios.items()), str(ratios)


@pytest.mark.parametrize("flag", ["--context", "--cache-tokens", "--concurrency"])
def test_memory_grows_with_each_setting(home, tmp_path, flag):
    folder = write_model(tmp_path / "model", **EIGHT_B)
    base = {"--context": 512, "--cache-tokens": 4096, "--concurrency": 2}
    settings = [base | {flag: base[flag] * times} for times in (1, 2, 8)]
    totals = [plan(folder, *sum(each.items(), ()), profile="h100")["memory"]["total"] for each in settings]
    assert totals == sorted(set(totals))


def test_a_large_vision_model_keeps_its_bits_on_three_desktop_cards(home, tmp_path):
    folder = write_model(tmp_path / "model", **(GEMMA_27B["text_config"] | {"torch_dtype": "bfloat16"}))
    (folder / "config.json").write_text(json.dumps(GEMMA_27B | {"dtype": "bfloat16"}))
    made = plan(folder, "--prefer", "quality", profile="rtx-3090:3")
    assert (made["quantization"], made["context"] >= 8192) == (None, True)
    assert {"--in-chunks", "--even-split"} <= set(made["command"])
    limited = plan(folder, "--max-memory", "40GiB", profile="h100:2")["command"]
    assert 39 * 2**30 < int(limited[limited.index("--most-allocated") + 1]) < 40 * 2**30
