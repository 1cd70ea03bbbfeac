"""gpt-oss-20b on personal machines: as OpenAI publishes it, and as GGUF files."""

import json

import pytest
from support.commands import in_process
from support.gguf_files import model_header, write_file
from support.models import write_model, write_safetensors

from launcher.units import GIB

LAYERS, HIDDEN, EXPERTS, TOKENS = 24, 2880, 32, 201088
CONFIG = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "transformers_version": "4.55.0.dev0",
    "num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "vocab_size": TOKENS,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True,
    "num_local_experts": EXPERTS, "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 7.0,
    "layer_types": ["sliding_attention", "full_attention"] * 12, "sliding_window": 128, "hidden_act": "silu",
    "max_position_embeddings": 131072, "rope_theta": 150000, "tie_word_embeddings": False,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
                     "original_max_position_embeddings": 4096, "truncate": False},
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
}  # fmt: skip
ATTENTION = {"q": (4096, HIDDEN), "k": (512, HIDDEN), "v": (512, HIDDEN), "o": (HIDDEN, 4096)}
EXPERT_BYTES = 3 * EXPERTS * HIDDEN * HIDDEN * 17 // 32  # in one layer
# The attention of all layers, and the output layer. The input embedding stays in main memory.
OTHER_VALUES = LAYERS * sum(rows * columns for rows, columns in ATTENTION.values()) + TOKENS * HIDDEN


def write_checkpoint(folder):
    tensors = {name: ("BF16", [TOKENS, HIDDEN]) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    for layer in range(LAYERS):
        own = {f"self_attn.{name}_proj.weight": ("BF16", shape) for name, shape in ATTENTION.items()}
        for name, rows in {"gate_up": 2 * HIDDEN, "down": HIDDEN}.items():
            own[f"mlp.experts.{name}_proj_blocks"] = ("U8", [EXPERTS, rows, HIDDEN // 32, 16])
            own[f"mlp.experts.{name}_proj_scales"] = ("U8", [EXPERTS, rows, HIDDEN // 32])
            own[f"mlp.experts.{name}_proj_bias"] = ("BF16", [EXPERTS, rows])
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    write_safetensors(write_model(folder) / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def write_converted(path, rest):
    keys = {"attention.head_count": 64, "attention.head_count_kv": 8, "attention.key_length": 64}
    keys |= {"attention.sliding_window": 128, "context_length": 131072, "feed_forward_length": HIDDEN}
    keys |= {"expert_count": EXPERTS, "expert_used_count": 4, "expert_feed_forward_length": HIDDEN}
    metadata, _ = model_header("gpt-oss", layers=LAYERS, hidden=HIDDEN, tokens=TOKENS, **keys)
    tensors = dict.fromkeys(("token_embd.weight", "output.weight"), ((TOKENS, HIDDEN), rest))
    for layer in range(LAYERS):
        tensors |= {f"blk.{layer}.attn_{name}.weight": (shape, rest) for name, shape in ATTENTION.items()}
        for name in ("gate", "up", "down"):
            tensors[f"blk.{layer}.ffn_{name}_exps.weight"] = ((EXPERTS, HIDDEN, HIDDEN), "MXFP4")
    return write_file(path, metadata, tensors)


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    return {
        "mxfp4": write_checkpoint(folder / "gpt-oss-20b"),
        "MXFP4": write_converted(folder / "gpt-oss-20b-mxfp4.gguf", "Q8_0"),
        "F16": write_converted(folder / "gpt-oss-20b-F16.gguf", "F16"),
    }


def plan(model, profile, *flags):
    return in_process("plan", model, "--profile", profile, *flags)


@pytest.mark.parametrize("form", ["mxfp4", "MXFP4", "F16"])
@pytest.mark.parametrize(
    ("profile", "device", "spills"),
    [
        ("apple-m4-48gb", "mps", False),
        ("rx-7900xtx", "rocm", False),
        ("strix-halo", "rocm", False),
        ("rtx-4060-laptop", "cuda", True),
        ("t4", "cuda", False),
        ("gtx-1080", "cuda", True),
        ("rtx-2080ti", "cuda", True),
        ("arc-b580", "vulkan", True),
    ],
)
def test_it_runs_on_the_gpu_with_its_experts_as_they_are(forms, form, profile, device, spills):
    made = plan(forms[form], profile)
    assert made["ok"], made
    assert (made["backend"], made["device"], made["quantization"]) == ("llamacpp", device, form)
    assert (made["cpu_layers"], made["cpu_expert_layers"] > 0) == (0, spills)
    assert made["context"] >= (8192 if spills else 32768)
    rest_in_8_bits = form == "MXFP4" or (form == "mxfp4" and spills)
    rest = OTHER_VALUES * (8.5 if rest_in_8_bits else 16) / 8
    on_gpu = (LAYERS - made["cpu_expert_layers"]) * EXPERT_BYTES
    assert made["memory"]["weights"] == pytest.approx(on_gpu + rest, rel=0.005)
    assert made["memory"]["host"] > made["cpu_expert_layers"] * EXPERT_BYTES


def test_rounding_the_rest_is_listed_and_strict_forbids_it(forms):
    changes = {change["what"]: change["to"] for change in plan(forms["mxfp4"], "rtx-4060-laptop")["changes"]}
    assert (changes["quantization of the 16-bit weights"], changes["weights"]) == (
        "8bit",
        "GGUF MXFP4 and Q8_0",
    )
    made = plan(forms["mxfp4"], "apple-m4-48gb", "--strict")
    assert [change for change in made["changes"] if "quantization" in change["what"]] == []
    assert 12.8 * GIB < made["conversion"]["disk"] < 13.1 * GIB
