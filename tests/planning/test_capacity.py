"""Concurrency, the shared cache, copies, splits, and the engines' own arguments."""

from dataclasses import replace

import pytest
from support.commands import run
from support.models import EIGHT_B, OPT_1_3B, SEVENTY_B, write_model

from launcher import StokerError
from launcher.config import Settings
from launcher.facts import calibrations
from launcher.facts.gather import gather_facts
from launcher.planning.calibration import Calibration
from launcher.planning.planner import make_plan
from launcher.server.remedies import Remedies
from launcher.units import GIB

TWENTY_SEVEN_B = {**EIGHT_B, "num_hidden_layers": 118}
AWQ_72B = {
    **SEVENTY_B,
    "intermediate_size": 29568,
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
HYBRID = {
    **EIGHT_B,
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "full_attention_interval": 4,
    "head_dim": 128,
}


@pytest.fixture
def facts(tmp_path):
    def gather(config, profile, *engine_args, **options):
        model = write_model(tmp_path / "model", **config)
        settings = Settings(profile=profile, engine_args=engine_args, **options)
        return gather_facts(str(model), settings, to_run=False)

    return gather


@pytest.fixture
def plan(facts):
    return lambda *arguments, **options: make_plan(facts(*arguments, **options))


def flag(plan, name):
    """Its value, or None. It must not be given twice."""
    command = plan.preview().command
    assert command.count(name) <= 1
    return command[command.index(name) + 1] if name in command else None


def test_a_data_centre_card_is_filled(plan):
    made = plan(EIGHT_B, "h100")
    assert (made.backend_name, made.setup.concurrency, made.setup.context) == ("vllm", 256, 32768)
    assert made.setup.cache_tokens > 400_000
    assert 2 * GIB < made.available - made.memory.total < 4 * GIB
    assert flag(made, "--max-num-seqs") == "256"
    assert int(flag(made, "--kv-cache-memory-bytes")) > made.setup.cache_tokens * 128 * 1024
    assert made.memory.kv_cache_min == 4 * GIB


@pytest.mark.parametrize("backend", ["vllm", "lmdeploy", "tgi", "llamacpp", "transformers"])
def test_more_cache_never_costs_bits_or_context(plan, backend):
    for profile in ("rtx-3090", "l4", "a100-80gb"):
        full, least = (
            plan(EIGHT_B, profile, backend=backend),
            plan(EIGHT_B, profile, backend=backend, concurrency=8),
        )
        assert (full.setup.context, full.quantization) == (least.setup.context, least.quantization)
        assert least.setup.cache_tokens <= 8 * least.setup.context


def test_a_laptop_keeps_room_for_its_desktop_and_a_cpu_stays_modest(plan):
    laptop, cpu = plan(OPT_1_3B, "rtx-3060-laptop"), plan({}, "cpu-16gb")
    assert (laptop.setup.concurrency, laptop.available - laptop.memory.total > GIB) == (8, True)
    assert (cpu.setup.concurrency, cpu.setup.context, cpu.setup.cache_tokens) == (8, 8192, 16384)


def test_recurrent_states_limit_the_default_concurrency(plan):
    made = plan(HYBRID, "l40s", backend="vllm")
    assert (made.setup.context, made.setup.concurrency > 8) == (32768, True)
    tight = plan(HYBRID, "t4", backend="llamacpp")
    alone = plan(HYBRID, "t4", backend="llamacpp", concurrency=1)
    assert (tight.setup.context, tight.bits) == (alone.setup.context, alone.bits)
    assert made.memory.kv_cache > made.setup.concurrency * 24 * 2**20  # 24 layers keep 1 MiB each.


def test_requests_that_the_cache_cannot_hold_get_a_warning(plan):
    crowded = plan(EIGHT_B, "h100", context=4096, concurrency=256)
    assert f"holds {crowded.setup.cache_tokens // 4096} of the 256" in crowded.to_json()["warnings"][0]
    roomy = plan(EIGHT_B, "h100", context=1024, concurrency=256)
    assert (roomy.warnings, roomy.setup.cache_tokens) == ((), 256 * 1024)


def test_cache_tokens_are_honoured_or_refused(plan, tiny):
    assert plan(EIGHT_B, "h100", cache_tokens=100_000).setup.cache_tokens == 100_000
    assert plan(EIGHT_B, "h100", cache_tokens=5000).setup.context == 5000
    with pytest.raises(StokerError, match="a cache of 9000000 tokens") as raised:
        plan(EIGHT_B, "h100", cache_tokens=9_000_000, strict=True)
    assert "--cache-tokens" not in raised.value.commands[0]
    refused = run("plan", tiny, "--context", "4096", "--cache-tokens", "100", "--json")
    assert (refused.code, "cannot hold one request" in refused.error["message"]) == (2, True)


def test_a_concurrency_of_eight_is_a_choice_too(plan):
    assert plan(EIGHT_B, "h100", concurrency=8).setup.concurrency == 8
    assert Settings(concurrency=8).flags()["concurrency"] == 8
    assert Settings(concurrency=8).without_flags("concurrency").asked_concurrency is None


def test_idle_cards_get_a_tip_which_leads_to_copies(plan):
    assert any("--devices 0,1,2,3,4,5,6,7 gives 8 copies" in tip for tip in plan(EIGHT_B, "h100:8").advice)
    copies = plan(EIGHT_B, "h100:8", devices=tuple(range(8)))
    assert (flag(copies, "--data-parallel-size"), flag(copies, "--tensor-parallel-size")) == ("8", "1")
    assert copies.setup.cache_tokens == plan(EIGHT_B, "h100").setup.cache_tokens


def test_a_model_that_barely_fits_one_card_is_split_instead(plan):
    setup = plan(EIGHT_B, "rtx-3090:2", devices=(0, 1)).setup
    assert (setup.copies, setup.tensor_parallel) == (1, 2)


def test_quantisation_groups_that_do_not_divide_lead_to_pipeline_stages(plan):
    made = plan(AWQ_72B, "rtx-4090:8", backend="vllm")
    assert (flag(made, "--tensor-parallel-size"), flag(made, "--pipeline-parallel-size")) == ("1", "3")
    with pytest.raises(
        StokerError, match="29568 values does not divide among 4 devices in whole quantisation groups"
    ):
        plan(AWQ_72B, "rtx-4090:8", backend="lmdeploy", devices=(0, 1, 2, 3))
    assert (
        plan(AWQ_72B | {"intermediate_size": 29696}, "rtx-4090:8", backend="vllm").setup.tensor_parallel == 4
    )


@pytest.mark.parametrize("backend", [None, "llamacpp", "transformers"])
def test_three_cards_hold_what_two_would_quantise(plan, backend):
    made = plan(TWENTY_SEVEN_B, "rtx-3090:3", backend=backend, prefer="quality")
    assert (len(made.setup.devices), made.quantization) == (3, None)


def test_six_cards_are_three_stages_of_two(plan):
    setup = plan(SEVENTY_B, "l40s:6", devices=tuple(range(6))).setup
    assert (setup.tensor_parallel, setup.stages) == (2, 3)


def test_vllms_own_arguments_are_read_into_the_plan_and_replace_ours(plan):
    words = ("-tp", "2", "--max_model_len=8K", "--max-num-seqs", "48", "--kv-cache-dtype", "fp8")
    made = plan(EIGHT_B, "h100:4", *words, backend="vllm", context=4096)
    setup = made.setup
    assert (len(setup.devices), setup.context, setup.concurrency, setup.cache_bits) == (2, 8192, 48, 8)
    assert made.memory.kv_cache_min == GIB // 4
    assert [flag(made, name) for name in ("--tensor-parallel-size", "--max-model-len")] == [None, None]
    assert (flag(made, "--max-num-seqs"), flag(made, "--kv-cache-dtype")) == ("48", "fp8")
    assert "--context: 4096 -> 8192" in str(made.changes[0])


def test_a_share_or_a_size_given_to_vllm_sizes_the_cache(plan):
    half = plan(EIGHT_B, "h100", "--gpu-memory-utilization", "0.5", backend="vllm")
    assert half.memory.total == pytest.approx(half.setup.device.memory_total / 2, rel=0.01)
    assert (flag(half, "--kv-cache-memory-bytes"), flag(half, "--gpu-memory-utilization")) == (None, "0.5")
    sized = plan(EIGHT_B, "h100", "--kv-cache-memory-bytes", "10G", backend="vllm")
    assert (sized.memory.kv_cache, sized.setup.cache_tokens) == (10 * GIB, pytest.approx(81920, abs=300))


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("lmdeploy", ("--tp", "2", "--session-len", "999")),
        ("tgi", ("--num-shard", "2", "--max-total-tokens", "999")),
    ],
)
def test_other_engines_arguments_are_read_too(plan, backend, words):
    made = plan(EIGHT_B, "h100:4", *words, backend=backend)
    assert (len(made.setup.devices), made.setup.context, flag(made, words[0])) == (2, 999, "2")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("-tp", "3"), "do not divide among 3"),
        (("-tp", "8"), "ask for 8 devices"),
        (("--max-num-seqs", "many"), "where a number belongs"),
        (("--max-num-seqs",), "where a number belongs"),
        (("--gpu-memory-utilization", "90"), "between 0 and 1"),
        (("--gpu-memory-utilization", "1"), "and 99% is free"),
        (("--kv-cache-memory-bytes", "1M"), "allow 1 MiB"),
    ],
)
def test_arguments_that_cannot_work_are_refused(plan, words, said):
    with pytest.raises(StokerError, match=said):
        plan(EIGHT_B, "h100:4", *words, backend="vllm")


def test_running_out_of_memory_costs_cache_before_context(facts):
    known = facts(EIGHT_B, "h100")
    first = make_plan(known)
    known, said = Remedies().after(StokerError("out-of-memory", "Failed.", phase="start"), first, known)
    second = make_plan(known)
    assert (second.backend_name, second.setup.context) == ("vllm", 32768)
    assert 0.7 < second.setup.cache_tokens / first.setup.cache_tokens < 0.8
    assert f"a cache of {second.setup.cache_tokens}" in said


def test_a_calibration_is_for_one_model_engine_and_machine(facts, tmp_path):
    known = facts(EIGHT_B, "h100")
    (model,), other = known.models, facts(EIGHT_B, "h200").machine
    calibrations.remember(tmp_path, model, known.machine, "vllm", Calibration(unpredicted_bytes=8 * GIB))
    assert calibrations.recall(tmp_path, model, known.machine, "tgi") is None
    assert calibrations.recall(tmp_path, model, other, "vllm") is None
    calibration = calibrations.recall(tmp_path, model, known.machine, "vllm")
    corrected = make_plan(replace(known, calibrations={(model.origin.identity, "vllm"): calibration}))
    assert make_plan(known).setup.cache_tokens - corrected.setup.cache_tokens == 65536
    (path,) = tmp_path.glob("measurements/*")
    for damaged in ("{", '{"format": 1, "most_memory": "x"}', '{"format": 2, "most_memory": 1}'):
        path.write_text(damaged)
        assert calibrations.recall(tmp_path, model, known.machine, "vllm") is None


def test_a_limit_ends_when_much_more_memory_is_free(facts):
    machine = facts(EIGHT_B, "h100").machine
    device = machine.accelerators[0]
    assert Calibration(most_memory=GIB, free_then=device.memory_free).on(device, machine).most_memory == GIB
    assert (
        Calibration(most_memory=GIB, free_then=device.memory_free // 2).on(device, machine).most_memory == 0
    )


def test_the_speed_follows_bandwidth_and_bits(plan):
    slow, fast = plan(EIGHT_B, "rtx-3090", prefer="quality").speed, plan(EIGHT_B, "h100").speed
    assert slow.low < 46 < slow.high <= 2 * slow.low  # as measured on that card
    assert fast.low > slow.high
    assert plan(EIGHT_B, "rtx-3090", quantize="4bit").speed.low > slow.high
    assert plan(EIGHT_B, "ascend-910b").to_json()["speed"] is None


def test_a_clearly_faster_plan_of_equal_quality_beats_the_engines_rank(plan):
    made, ranked_higher = (plan(EIGHT_B, "h100", quantize="4bit", backend=name) for name in (None, "tgi"))
    assert (made.backend_name, made.compromise) == ("llamacpp", ranked_higher.compromise)


def test_a_preset_scheme_of_compressed_tensors_is_refused_by_lmdeploy(plan):
    stored = {"quant_method": "compressed-tensors", "config_groups": {"FP8": ["Linear"]}}
    with pytest.raises(StokerError, match=r"lmdeploy does not support .*compressed-tensors"):
        plan({"quantization_config": stored}, "rtx-4090", backend="lmdeploy")
