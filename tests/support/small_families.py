"""A small model of each family whose cache is laid out differently, as arguments for its config class."""

import json
import subprocess
from pathlib import Path

from support.cache import code_of, made_once
from support.commands import TIMEOUT
from support.real_shapes import shape

VOCABULARY = 259
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = {
    "kv_lora_rank": 128,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
}
ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32, "n_shared_experts": 1}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
PER_LAYER_INPUT = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 256}


def small(model_type, layers=4, kv_heads=1, **more):
    return shape(model_type, layers, 128, 2, kv_heads, 64, VOCABULARY, 131072, **{"head_dim": 64, **more})


SMALL_FAMILIES = {
    "llama": small("llama"),
    "mistral": small("mistral", sliding_window=1024),
    "qwen2": small("qwen2", use_sliding_window=True, sliding_window=1024, max_window_layers=2),
    "gemma2": small("gemma2", sliding_window=1024),
    "gemma3": small("gemma3_text", 7, sliding_window=1024),
    "gemma3n": small("gemma3n_text", 25, sliding_window=512, num_kv_shared_layers=5, **PER_LAYER_INPUT),
    "gemma4": small(
        "gemma4_text", 12, 2, sliding_window=512, global_head_dim=128, num_global_key_value_heads=1,
        attention_k_eq_v=True, **PER_LAYER_INPUT,
    ),
    "gemma4-shared": small(
        "gemma4_text", 12, sliding_window=512, global_head_dim=128, num_kv_shared_layers=6, **PER_LAYER_INPUT
    ),
    "gpt-oss": small("gpt_oss", sliding_window=128, **EXPERTS),
    "llama4": small("llama4_text", intermediate_size_mlp=64, **EXPERTS),
    "cohere2": small("cohere2", sliding_window=1024, rotary_pct=1.0),
    "olmo3": small("olmo3", sliding_window=1024),
    "deepseek": small("deepseek_v3", 4, 2, first_k_dense_replace=1, n_group=1, topk_group=1, **LATENT, **ROUTED),
    "qwen3-next": small(
        "qwen3_next", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32,
        shared_expert_intermediate_size=32, **DELTA_NET,
    ),
    "qwen3.5": small("qwen3_5_text", **DELTA_NET),
    "nemotron-h": small(
        "nemotron_h", layers_block_type=["mamba", "moe", "attention", "mamba"], mamba_num_heads=4,
        mamba_head_dim=64, n_groups=2, rms_norm_eps=1e-5, moe_shared_expert_intermediate_size=32, **ROUTED,
    ),
    "granite-hybrid": small(
        "granitemoehybrid", layer_types=["mamba", "mamba", "attention", "mamba"], shared_intermediate_size=64,
        **MAMBA_2, **EXPERTS,
    ),
    "lfm2": small("lfm2", layer_types=["conv", "conv", "full_attention", "conv"], block_auto_adjust_ff_dim=False),
    "jamba": small("jamba", attn_layer_period=4, attn_layer_offset=2, num_experts=2, mamba_d_state=64),
    "falcon-h1": small("falcon_h1", mamba_d_ssm=256, **MAMBA_2),
    "mamba": {"model_type": "mamba", "num_hidden_layers": 4, "hidden_size": 128, "vocab_size": VOCABULARY, "state_size": 128},
}  # fmt: skip


def small_families(python, llama_server):
    """A read-only folder with FAMILY and FAMILY.gguf for each family."""
    return _run_converter("families", python, llama_server, SMALL_FAMILIES, [])


def gguf_names(python, llama_server, classes):
    """The name that upstream's converter gives to each of these classes of transformers."""
    folder = _run_converter("gguf-names", python, llama_server, {}, list(classes))
    return json.loads((folder / "names.json").read_text())


def _run_converter(name, python, llama_server, configs, classes):
    (tree,) = llama_server.parents[2].glob("llamacpp-source-*/tree")
    script = Path(__file__).with_name("convert_families.py")

    def fill(folder):
        command = [python, script, tree, folder, json.dumps(configs), *classes]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert result.returncode == 0, result.stderr[-3000:]
        (folder / "names.json").write_text(result.stdout.splitlines()[-1])

    return made_once(name, [], [code_of(python, script), tree, configs, classes], fill)
