"""Plans for quantised checkpoints: the engine, the release, the split and the cache. test_kernel_tables.py has the engines judge them."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from support import schemes
from support.commands import in_process
from support.models import write_safetensors
from support.quantized_models import WIDTHS, dense, write_quantized

from launcher.backend import EngineArguments, StokerError
from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan

LLAMA = WIDTHS["Llama-8B"]
MIXTURE = WIDTHS["Qwen3-30B-A3B"]
WITH_IMAGES = {
    **WIDTHS["Qwen2.5-7B"],
    "model_type": "qwen2_vl",
    "architectures": ["Qwen2VLForConditionalGeneration"],
    "vision_config": {"hidden_size": 1280},
}
WITH_FP8_CACHE = {**schemes.packed(), "kv_cache_scheme": schemes.FP8_CACHE}
OLD_DRIVER = {"driver_cuda": (12, 9)}


@pytest.fixture
def plan(tmp_path):
    def make(config, description, profile, backend="vllm", machine=(), file=None, plain=(), **options):
        count = int(profile.partition(":")[2] or 0)
        options.setdefault("devices", tuple(range(count)) or None)
        folder = write_quantized(tmp_path / "model", config, description, file, plain)
        facts = gather_facts(str(folder), Settings(profile=profile, backend=backend, **options), to_run=False)
        machine = {"driver_cuda": (13, 2), "container_runtime": "docker", "cuda_toolkit": (), **dict(machine)}
        return make_plan(replace(facts, machine=replace(facts.machine, **machine)))

    return make


@pytest.fixture
def refusal(plan):
    def find(*arguments, **options):
        with pytest.raises(StokerError) as raised:
            plan(*arguments, **options)
        return f"{raised.value.cause}: {raised.value.message}"

    return find


@pytest.fixture
def report(shared, tmp_path):
    def build(case, *flags):
        folder = shared / "cases/reports" / case
        subprocess.run([sys.executable, folder.with_name("build.py"), folder, tmp_path / "model"], check=True)
        return in_process("plan", tmp_path / "model", "--profile", folder / "profile.toml", *flags)

    return build


def flag(made, name):
    return EngineArguments(made["command"] if isinstance(made, dict) else made.preview().command).text(name)


def split(made):
    return int(flag(made, "--tensor-parallel-size") or flag(made, "-tp")), int(
        flag(made, "--pipeline-parallel-size") or 1
    )


@pytest.mark.parametrize("case", ["autoround-dual-3090", "modelopt-side-file", "vllm-awq-group-split"])
def test_reports_that_call_for_vllm(report, case):
    made = report(case)
    assert (made["backend"], made["quantization"] is not None) == ("vllm", True)


def test_the_report_of_an_fp8_cache_on_turing(report):
    made = report("fp8-kv-scheme-turing")
    assert (made["backend"], made["cache_bits"], flag(made, "--kv-cache-dtype")) == ("vllm", 16, "float16")


def test_the_report_of_marlins_tile(report):
    width, stages = split(report("vllm-glm-air-marlin-tile"))
    assert (10944 % (64 * width), stages > 4) == (0, True)


def test_the_report_of_one_key_head_on_tgi(report):
    error = report("tgi-kv-heads-zero", "--backend", "tgi", "--devices", "0,1,2,3")["error"]
    assert (error["cause"], "1 for keys" in error["message"]) == ("parallel-indivisible", True)


@pytest.mark.parametrize(
    ("config", "description", "profile", "release"),
    [
        (LLAMA, schemes.auto_round(), "rtx-3090", "vllm"),
        (LLAMA, schemes.gptq(), "t4", "vllm"),
        (LLAMA, schemes.gptq(desc_act=True), "a10", "vllm-cu12"),
        (LLAMA, schemes.gptq(group=-1, desc_act=True), "a10", "vllm"),
        (LLAMA, schemes.gptq(3), "a10", "vllm-cu12"),
        (LLAMA, schemes.packed(actorder="group"), "h100", "vllm-cu12"),
        (LLAMA, schemes.packed(actorder="weight"), "h100", "vllm"),
        (LLAMA, schemes.packed(3), "a10", "vllm"),
        (LLAMA, schemes.modelopt_in_config("NVFP4", group_size=16), "rtx-3090", "vllm"),
        (MIXTURE, schemes.packed(symmetric=False), "a10", "vllm"),
    ],
)
def test_a_scheme_gets_the_release_that_has_its_kernel(plan, config, description, profile, release):
    assert plan(config, description, profile).support.needs.engine == release


@pytest.mark.parametrize(
    ("backend", "config", "description", "profile", "words"),
    [
        ("vllm", LLAMA, schemes.awq(version="gemv"), "a10", "awq int4 group=128 format=gemv weights."),
        ("vllm", LLAMA, schemes.gptq(checkpoint_format="marlin"), "a10", "format=marlin"),
        ("vllm", LLAMA, schemes.gptq(group=1024), "a10", "group=1024"),
        ("vllm", LLAMA, {"quant_method": "hqq"}, "a10", "does not support hqq weights"),
        ("vllm", LLAMA, schemes.modelopt_in_config("INT4_AWQ"), "h100", "modelopt INT4_AWQ"),
        ("vllm", LLAMA, schemes.INT8_CHANNELS, "rtx-5090", "compute capability 7.5 or 8.0 or 8.9 or 9.0"),
        (
            "vllm",
            LLAMA,
            {**schemes.FP8_CHANNELS, "sparsity_config": {"format": "sparse-24-bitmask"}},
            "h100",
            "sparse",
        ),
        (
            "vllm",
            LLAMA,
            {**WITH_FP8_CACHE, "kv_cache_scheme": schemes.values("int", 8, "tensor")},
            "h100",
            "int8 KV cache",
        ),
        (
            "vllm",
            MIXTURE,
            schemes.compressed("float-quantized", schemes.values("float", 8, "channel")),
            "h100",
            "per-channel experts",
        ),
        ("lmdeploy", MIXTURE, schemes.awq(), "a10", "awq int4 group=128 experts"),
        ("lmdeploy", LLAMA, schemes.packed(group=32), "a10", "compressed-tensors int4 group=32 weights"),
        ("lmdeploy", LLAMA, schemes.fp8(), "h100", "fp8 per-tensor weights"),
        ("lmdeploy", LLAMA, schemes.fp8(block=128), "a10", "compute capability 8.9 or more"),
        ("tgi", LLAMA, schemes.fp8(block=128), "a10", "fp8 block=128"),
        ("tgi", LLAMA, schemes.auto_round(), "a10", "auto-round"),
        ("tgi", LLAMA, schemes.compressed("nvfp4-pack-quantized", schemes.NVFP4), "h100", "fp4 group=16"),
        ("mii", LLAMA, schemes.awq(), "a10", "awq"),
        ("transformers", LLAMA, schemes.auto_round(), "a10", "auto-round"),
    ],
)
def test_a_scheme_without_a_kernel_is_refused_by_name(refusal, backend, config, description, profile, words):
    said = refusal(config, description, profile, backend)
    assert (said.partition(":")[0], words in said) == ("quantization-unsupported", True), said


def test_only_the_layers_that_are_quantised_need_a_kernel(plan):
    only_experts = plan(MIXTURE, schemes.packed(group=32), "a10", "lmdeploy", plain=("self_attn",))
    assert only_experts.backend_name == "lmdeploy"
    glm = (WIDTHS["GLM-Air"], schemes.FP8_CHANNELS, "rtx-3090:2")
    assert split(
        plan(
            *glm,
            machine=OLD_DRIVER,
            concurrency=1,
            engine_args=("-tp", "2"),
            plain=("mlp.gate", "mlp.up", "mlp.down"),
        )
    ) == (2, 1)


def test_each_group_of_a_mixed_checkpoint_needs_a_kernel(plan, refusal):
    def mixed(weights):
        groups = {
            "group_1": {"targets": ["re:.*self_attn.*"], "weights": weights},
            **schemes.packed()["config_groups"],
        }
        return {**schemes.packed(), "config_groups": groups}

    assert plan(LLAMA, mixed(schemes.values("int", 4, 32)), "a10").backend_name == "vllm"
    assert "int4 group=48" in refusal(LLAMA, mixed(schemes.values("int", 4, 48)), "a10")


@pytest.mark.parametrize(
    ("width", "description", "profile", "machine", "expected"),
    [
        ("GLM-Air", schemes.FP8_CHANNELS, "rtx-3090:8", OLD_DRIVER, (1, 8)),
        (
            "GLM-Air",
            schemes.FP8_CHANNELS,
            "rtx-3090:8",
            {},
            (8, 1),
        ),  # The newest release pads Marlin's tiles.
        (
            "GLM-Air",
            schemes.FP8_CHANNELS,
            "rtx-4090:8",
            OLD_DRIVER,
            (8, 1),
        ),  # Ada has FP8, and needs no Marlin.
        ("Qwen2.5-7B", schemes.fp8(block=128), "h100:4", {}, (4, 1)),
        ("Llama-2-7B", schemes.fp8(block=128), "h100:4", {}, (2, 2)),
        ("Llama-2-7B", schemes.awq(), "a10:4", {}, (2, 2)),
        ("Qwen3-30B-A3B", schemes.packed(), "a10:4", {}, (2, 2)),
        ("Qwen3-30B-A3B", schemes.awq(), "a10:4", {}, (4, 1)),  # For these it divides the groups.
    ],
)
def test_the_split_is_one_that_the_kernels_take(plan, width, description, profile, machine, expected):
    made = plan(WIDTHS[width], description, profile, machine=machine, cache_tokens=None, context=4096)
    layouts = made.backend.layouts(made.job, made.support)
    taken = next(each for each in layouts if each.devices == len(made.job.devices) and each.copies == 1)
    assert (taken.devices // taken.stages, taken.stages) == expected


def test_a_split_that_is_asked_for_is_refused_with_the_tile(refusal):
    said = refusal(
        WIDTHS["GLM-Air"], schemes.FP8_CHANNELS, "rtx-3090:8", machine=OLD_DRIVER, engine_args=("-tp", "8")
    )
    assert said.startswith("parallel-indivisible")
    assert "among 8 devices in whole tiles of the Marlin kernel (64 x 128 or 128 x 64)" in said


def test_weights_that_the_plan_quantises_get_a_split_that_their_kernel_takes(plan):
    large = {**WIDTHS["Qwen2.5-72B"], "num_hidden_layers": 72}
    made = [plan(large, None, "rtx-3090:4", machine=driver, devices=None) for driver in (OLD_DRIVER, {})]
    assert [(each.setup.quantize, split(each)) for each in made] == [("8bit", (2, 2)), ("8bit", (4, 1))]


def test_a_layer_that_no_tile_fits_is_refused_even_on_one_device(refusal):
    said = refusal(WIDTHS["SmolLM2"], schemes.FP8_CHANNELS, "a10", machine=OLD_DRIVER)
    assert (said.startswith("quantization-unsupported"), "Marlin" in said) == (True, True)


@pytest.mark.parametrize(("keys", "devices", "works"), [(2, 4, False), (4, 4, True), (1, 2, False)])
def test_tgi_does_not_copy_key_heads(plan, refusal, keys, devices, works):
    arguments = ({**LLAMA, "num_key_value_heads": keys}, None, f"a10:{devices}", "tgi")
    if works:
        assert flag(plan(*arguments), "--num-shard") == str(devices)
    else:
        assert refusal(*arguments).startswith("parallel-indivisible")


@pytest.mark.parametrize("profile", ["t4", "a10", "rtx-4090", "h100"])
def test_the_cache_is_the_plans_whatever_the_checkpoint_asks_for(plan, profile):
    for description, file in (
        (WITH_FP8_CACHE, None),
        (schemes.modelopt("NVFP4", "FP8"), "hf_quant_config.json"),
    ):
        made = plan(LLAMA, description, profile, file=file)
        assert (made.setup.cache_bits, flag(made, "--kv-cache-dtype")) == (16, made.setup.dtype)


def test_the_older_release_always_takes_the_checkpoints_cache(plan, refusal):
    made = plan(LLAMA, WITH_FP8_CACHE, "rtx-4090", machine=OLD_DRIVER)
    assert (made.setup.cache_bits, flag(made, "--attention-backend")) == (8, "TRITON_ATTN")
    assert "cache: 16bit -> 8bit (the checkpoint asks for it)" in map(str, made.changes)
    assert "--cache-bits 16" in refusal(LLAMA, WITH_FP8_CACHE, "rtx-4090", machine=OLD_DRIVER, cache_bits=16)
    assert "FP8 cache" in refusal(LLAMA, WITH_FP8_CACHE, "a10", machine=OLD_DRIVER)


def test_scales_for_each_head_need_flash_attention_3(plan, refusal):
    by_head = {**WITH_FP8_CACHE, "kv_cache_scheme": schemes.values("float", 8, "attn_head")}
    assert plan(LLAMA, by_head, "h100").backend_name == "vllm"
    assert "scales by head" in refusal(LLAMA, by_head, "a10")


@pytest.mark.parametrize(
    ("file", "stated", "restated"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 128}, schemes.gptq()),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "gemm"}, schemes.awq()),
        (None, {**schemes.auto_round(), "quant_method": "intel/auto-round"}, schemes.auto_round()),
    ],
)
def test_a_description_in_another_place_or_form_is_restated_in_a_copy(tmp_path, file, stated, restated):
    folder = write_quantized(
        tmp_path / "model",
        {**WIDTHS["Qwen2.5-0.5B"], "torch_dtype": "float16", "num_hidden_layers": 1},
        restated,
    )
    config = json.loads((folder / "config.json").read_text())
    if file:
        del config["quantization_config"]
        (folder / file).write_text(json.dumps(stated))
    else:
        config["quantization_config"] = stated
    (folder / "config.json").write_text(json.dumps(config))
    assert in_process("prepare", folder, "--profile", "a10", "--backend", "vllm", "--out", tmp_path / "copy")[
        "ok"
    ]
    assert json.loads((tmp_path / "copy/config.json").read_text())["quantization_config"] == restated


def test_a_side_file_beside_plain_weights_is_a_leftover(tmp_path):
    for file, stated in (
        ("quantize_config.json", schemes.gptq()),
        ("hf_quant_config.json", schemes.modelopt("FP8")),
    ):
        folder = write_quantized(tmp_path / file, LLAMA, None)
        (folder / file).write_text(json.dumps(stated))
        assert in_process("plan", folder, "--profile", "h100")["quantization"] is None


@pytest.mark.parametrize(
    "value", [None, "text", -3, [], [None], {"a": None}, {"(": {"targets": ["re:("]}}, 1e30]
)
def test_a_description_of_any_form_gets_a_plan_or_a_refusal(tmp_path, value):
    keys = "bits group_size dynamic extra_config config_groups weight_block_size quantized_layers kv_cache_scheme"
    for description in (
        schemes.gptq(),
        schemes.auto_round(),
        schemes.packed(),
        schemes.fp8(),
        schemes.modelopt_in_config("MIXED_PRECISION"),
    ):
        folder = write_quantized(tmp_path, {**LLAMA, "num_hidden_layers": 1}, description)
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= dict.fromkeys(keys.split(), value)
        (folder / "config.json").write_text(json.dumps(config))
        made = in_process("plan", folder, "--profile", "h100", "--backend", "vllm")
        assert made["ok"] or made["error"]["cause"] == "quantization-unsupported", made


def write_bitsandbytes(folder, config=LLAMA, **options):
    write_quantized(folder, config, schemes.bitsandbytes(4) | options)
    flat = {f"model.layers.{n}.mlp.up_proj.weight": ("U8", [2**28, 1]) for n in range(8)}
    write_safetensors(
        folder / "model.safetensors", flat | {"model.embed_tokens.weight": ("BF16", [32000, 4096])}
    )
    return folder


@pytest.mark.parametrize(
    ("config", "options", "why"),
    [
        (LLAMA, {"bnb_4bit_quant_storage": "uint8", "llm_int8_skip_modules": ["model.layers.1.mlp"]}, None),
        (LLAMA, {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp.down_proj"]}, None),
        (LLAMA, {"bnb_4bit_quant_storage": "bfloat16"}, "stored as bfloat16"),
        (LLAMA, {"llm_int8_skip_modules": ["model.layers.1.mlp.up_proj"]}, "keep model.layers.1.mlp.up_proj"),
        (WITH_IMAGES, {"llm_int8_skip_modules": ["lm_head", "visual"]}, None),
        (WITH_IMAGES, {"llm_int8_skip_modules": ["model.layers.1.mlp"]}, "keep model.layers.1.mlp"),
    ],
)
def test_bitsandbytes_that_vllm_cannot_load_goes_to_transformers(tmp_path, config, options, why):
    made = in_process("plan", write_bitsandbytes(tmp_path, config, **options), "--profile", "a10")
    assert made["backend"] == ("transformers" if why else "vllm")
    if why:
        assert any(why in rejection["why"] for rejection in made["rejected"])


@pytest.mark.parametrize(
    ("name", "tensor", "backend"),
    [
        ("0.up_proj.weight", ("U8", [2**20, 1]), "vllm"),
        ("gate_up_proj", ("BF16", [8, 1536, 2048]), "transformers"),
    ],
)
def test_vllm_takes_bitsandbytes_only_with_quantised_experts(tmp_path, name, tensor, backend):
    folder = write_quantized(tmp_path, MIXTURE, schemes.bitsandbytes(4))
    tensors = {"model.embed_tokens.weight": ("BF16", [32000, 2048])}
    for layer in range(8):
        tensors[f"model.layers.{layer}.self_attn.q_proj.weight"] = ("U8", [2**22, 1])
        tensors[f"model.layers.{layer}.mlp.experts.{name}"] = tensor
    write_safetensors(folder / "model.safetensors", tensors)
    assert in_process("plan", folder, "--profile", "a10")["backend"] == backend


def test_bitsandbytes_gets_the_release_that_reads_it_and_whole_layers(tmp_path):
    folder = write_bitsandbytes(tmp_path)
    made = in_process("plan", folder, "--profile", "a10", "--backend", "vllm")
    assert {"vllm==0.19.1", "bitsandbytes"} <= {pin.partition("==0.5")[0] for pin in made["pins"]}
    refused = in_process("plan", folder, "--profile", "a10:2", "--backend", "vllm", "--", "-tp", "2")
    assert refused["error"]["cause"] == "parallel-indivisible"


def test_sparse_attention_needs_its_cards_and_a_toolkit(plan, refusal):
    sparse = {
        **WIDTHS["DeepSeek-Lite"],
        "model_type": "deepseek_v32",
        "architectures": ["DeepseekV32ForCausalLM"],
        "index_topk": 2048,
    }
    assert plan(sparse, None, "h100", machine={"cuda_toolkit": (13, 0)}).backend_name == "vllm"
    assert "toolkit" in refusal(sparse, None, "h100")
    assert "only on compute capability 9.0" in refusal(sparse, None, "a100-80gb")
    assert "does not hold" in refusal(sparse, None, "h100", "lmdeploy")


def test_heads_that_triton_does_not_take_get_other_attention(plan):
    narrow = dense("llama", "LlamaForCausalLM", 512, 32, 32, 16, 1024)
    assert flag(plan(narrow, None, "t4"), "--attention-backend") in (None, "FLEX_ATTENTION")


def test_lmdeploy_is_not_given_experts_that_it_routes_wrongly(refusal):
    assert "router's bias" in refusal(WIDTHS["GLM-Air"], None, "h100", "lmdeploy")


def test_tgi_takes_the_checkpoints_cache_and_the_plan_says_so(plan, refusal):
    assert [
        plan(LLAMA, each, "a10", "tgi").setup.cache_bits for each in (WITH_FP8_CACHE, schemes.packed())
    ] == [8, 16]
    assert "--strict" in refusal(LLAMA, WITH_FP8_CACHE, "a10", "tgi", strict=True)


def test_a_class_without_pipeline_stages_is_not_given_any(plan, refusal):
    assert split(plan({**LLAMA, "num_hidden_layers": 32, "intermediate_size": 2**17}, None, "h100:3")) == (
        1,
        3,
    )
    whole = {**LLAMA, "architectures": ["IQuestLoopCoderForCausalLM"]}
    assert refusal(whole, None, "h100:3").startswith("parallel-indivisible")


def test_vllm_also_divides_the_vocabulary(refusal):
    config = dense("llama", "LlamaForCausalLM", 3072, 24, 24, 128, 6144)
    assert "vocabulary of 32000" in refusal(config, None, "h100:3", engine_args=("-tp", "3"))


@pytest.mark.parametrize(
    "architecture", ["Step5ForCausalLM", "Step5ForConditionalGeneration", "HYV4FlashForCausalLM"]
)
def test_an_architecture_with_kernels_for_some_cards_is_refused_on_the_others(plan, refusal, architecture):
    config = {**LLAMA, "architectures": [architecture]}
    assert plan(config, None, "h100").backend_name == "vllm"
    assert "only on compute capability 9.0 or 10.0" in refusal(config, None, "rtx-5090")


def test_lmdeploy_needs_each_joined_fp8_matrix_to_be_whole_blocks(refusal):
    narrow_keys = dense("llama", "LlamaForCausalLM", 576, 9, 3, 64, 1536)
    assert "whole tiles" in refusal(narrow_keys, schemes.fp8(block=128), "h100", "lmdeploy")
