"""Reading configs and headers, and catching damage."""

import json
import os
import pickle
import zipfile

import pytest
from support.models import TINY, write_model, write_safetensors

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.read_model import inspect_model
from launcher.models.shape import read_shape, text_config
from launcher.stores.table import parse_reference

BASE = {"num_hidden_layers": 8, "hidden_size": 512, "num_attention_heads": 8}
PER_HEAD = 2 * 64 * 2  # a key and a value of 64 numbers, at 16 bits


def inspect(folder):
    return inspect_model(str(folder), Settings())[0]


def refusal(folder):
    with pytest.raises(StokerError) as raised:
        inspect(folder)
    return raised.value


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (BASE, 8 * 8 * PER_HEAD),
        ({"n_layer": 8, "n_embd": 512, "n_head": 8}, 8 * 8 * PER_HEAD),
        ({**BASE, "num_key_value_heads": 2}, 8 * 2 * PER_HEAD),
        ({**BASE, "model_type": "mistral", "num_key_value_heads": None}, 8 * 8 * PER_HEAD),
        ({**BASE, "model_type": "falcon", "num_kv_heads": 8}, 8 * PER_HEAD),
        (
            {**BASE, "model_type": "falcon", "num_kv_heads": 4, "new_decoder_architecture": True},
            8 * 4 * PER_HEAD,
        ),
        ({**BASE, "multi_query_attention": True, "multi_query_group_num": 2}, 8 * 2 * PER_HEAD),
        ({**BASE, "head_dim": 128}, 8 * 8 * 2 * PER_HEAD),
        ({**BASE, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 8 * 576 * 2),
        ({**BASE, "layer_types": ["sliding_attention", "full_attention"] * 4}, 8 * 8 * PER_HEAD),
        ({**BASE, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}, 2 * 8 * PER_HEAD),
        ({**BASE, "hybrid_override_pattern": "M-M*-M*-"}, 2 * 8 * PER_HEAD),
        ({**BASE, "attn_layer_period": 8, "attn_layer_offset": 4}, 8 * PER_HEAD),
        ({**BASE, "full_attention_interval": 4}, 2 * 8 * PER_HEAD),
        ({**BASE, "num_kv_shared_layers": 3}, 5 * 8 * PER_HEAD),
        ({"model_type": "mamba", "num_hidden_layers": 8, "hidden_size": 512}, 0),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 8}}, 8 * 4 * 4 * PER_HEAD),
        ({"llm_config": BASE, "vision_config": {"num_hidden_layers": 99}}, 8 * 8 * PER_HEAD),
    ],
)
def test_cache_bytes_per_token(config, expected):
    assert read_shape(text_config(config)).kv_bytes_per_token == expected


@pytest.mark.parametrize(
    ("described", "tensors"),
    [
        (
            {"quant_method": "awq", "bits": 4},
            {"a.qweight": ("I32", [64, 8]), "a.scales": ("F16", [1, 64]), "a.qzeros": ("I32", [1, 8])},
        ),
        ({"quant_method": "gptq", "bits": 3}, {"a.qweight": ("I32", [6, 64]), "a.g_idx": ("I32", [64])}),
        ({"quant_method": "fp8"}, {"a.weight": ("F8_E4M3", [64, 64]), "a.weight_scale_inv": ("F32", [1, 1])}),
        ({"quant_method": "mxfp4"}, {"a_blocks": ("U8", [64, 2, 16]), "a_scales": ("U8", [64, 2])}),
        (
            {"load_in_4bit": True},
            {
                "a.weight": ("U8", [2048, 1]),
                "a.weight.absmax": ("F32", [64]),
                "a.weight.quant_state.x": ("U8", [80]),
            },
        ),
    ],
)
def test_quantised_parameters_are_counted_without_their_scales(tmp_path, described, tensors):
    write_model(tmp_path, quantization_config=described)
    write_safetensors(tmp_path / "model.safetensors", tensors)
    assert inspect(tmp_path).weights.parameters == 64 * 64


def shard(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    weight_map = {name: f"model-0000{name}-of-00002.safetensors" for name in "12"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def as_pickle(folder, data):
    (folder / "model.safetensors").unlink()
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", data)


def configure(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps({**TINY, **changes}))


@pytest.mark.parametrize(
    ("damage", "cause", "said"),
    [
        (lambda f: os.truncate(f / "model.safetensors", 5000), "weights-corrupt", "truncated"),
        (lambda f: (f / "model.safetensors").write_bytes(b""), "weights-corrupt", "header"),
        (
            lambda f: (f / "model.safetensors").write_bytes(b"\xff" * 99),
            "weights-corrupt",
            "limit of 100 MiB",
        ),
        (
            lambda f: (f / "model.safetensors").write_text("version https://git-lfs.example/spec/v1"),
            "weights-corrupt",
            "LFS pointer",
        ),
        (lambda f: (f / "model.safetensors").unlink(), "weights-missing", "no weights"),
        (shard, "weights-missing", "00002-of-00002"),
        (lambda f: as_pickle(f, b"\x80\x02}q"), "weights-corrupt", "truncated"),
        (lambda f: as_pickle(f, pickle.dumps({"a": [1]})), "weights-non-tensor", "a is a list"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer-broken", "no tokenizer"),
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "weights-missing", "LoRA"),
        (lambda f: (f / "config.json").write_text("{'a': 1}"), "config-invalid", "not valid JSON"),
        (lambda f: (f / "config.json").write_text("[" * 10**5), "config-invalid", "not valid JSON"),
        (lambda f: os.truncate(f / "config.json", 2**30), "config-invalid", "limit of 16 MiB"),
        (configure(hidden_size="wide"), "config-invalid", "hidden_size"),
        (configure(auto_map=3), "config-invalid", "wrong kind"),
        (configure(model_type="vit", architectures=["ViTModel"]), "architecture-unsupported", "ViTModel"),
        (
            configure(architectures=["LlamaForSequenceClassification"]),
            "architecture-unsupported",
            "Classification",
        ),
        (
            configure(
                model_type="whisper",
                architectures=["WhisperForConditionalGeneration"],
                is_encoder_decoder=True,
            ),
            "architecture-unsupported",
            "Whisper",
        ),
    ],
)
def test_damage_is_named(tmp_path, damage, cause, said):
    damage(write_model(tmp_path))
    error = refusal(tmp_path)
    assert (error.cause, said in error.message) == (cause, True), error.message


@pytest.mark.parametrize(
    ("name", "cause"), [("tokenizer.json", "tokenizer-broken"), ("generation_config.json", "config-invalid")]
)
def test_a_json_file_that_is_cut_short_is_named(tmp_path, name, cause):
    (write_model(tmp_path) / name).write_text('{"version": "1.0", "vocab": {"a')
    error = refusal(tmp_path)
    assert (error.cause, name in error.message) == (cause, True)


def test_a_pickle_is_read_without_being_run(tmp_path):
    as_pickle(write_model(tmp_path), f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode())
    assert "needs code to load (os.mkdir)" in refusal(tmp_path).message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/model", ("org/model", None, None)),
        ("org/model-GGUF:Q4_K_M", ("org/model-GGUF", None, "Q4_K_M")),
        ("https://huggingface.co/org/model/", ("org/model", None, None)),
        ("hf.co/org/model?library=vllm", ("org/model", None, None)),
        ("https://huggingface.co/org/model/tree/refs%2Fpr%2F1", ("org/model", "refs/pr/1", None)),
        ("https://huggingface.co/org/model/blob/main/q4/m.gguf", ("org/model", "main", "q4/m.gguf")),
    ],
)
def test_hub_references(text, expected):
    reference = parse_reference(text)
    assert (reference.name, reference.revision, reference.variant) == expected


def test_a_misspelt_folder_suggests_its_neighbour(tmp_path):
    write_model(tmp_path / "Llama-7B")
    assert refusal(tmp_path / "lama-7b").fix == "Did you mean Llama-7B?"


@pytest.mark.parametrize(
    ("name", "is_output"), [("lm_head.weight", True), ("output.weight", True), ("mlp.output.weight", False)]
)
def test_an_output_layer_is_known_by_its_name(tmp_path, name, is_output):
    folder = write_model(tmp_path / "model")
    write_safetensors(folder / "model.safetensors", {name: ("F32", [100, 64])})
    assert inspect(folder).weights.has_output_layer == is_output
