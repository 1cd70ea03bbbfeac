"""Sparse checkpoints with the real names and packed shapes of quantised tensors."""

import json

from support.models import write_model, write_safetensors


def dense(model_type, architecture, hidden, heads, kv_heads, head_size, wide, **more):
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "torch_dtype": "bfloat16",
        "num_hidden_layers": 8,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": wide,
        "vocab_size": 32000,
        "tie_word_embeddings": True,
        **more,
    }


MIXTURE = {"num_experts_per_tok": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "q_lora_rank": None,
}
# The widths of published models, with few layers and experts.
WIDTHS = {
    "Llama-8B": dense("llama", "LlamaForCausalLM", 4096, 32, 8, 128, 14336),
    "Llama-2-7B": dense("llama", "LlamaForCausalLM", 4096, 32, 32, 128, 11008),
    "SmolLM2": dense("llama", "LlamaForCausalLM", 576, 9, 3, 64, 1536),
    "Qwen2.5-0.5B": dense("qwen2", "Qwen2ForCausalLM", 896, 14, 2, 64, 4864),
    "Qwen2.5-7B": dense("qwen2", "Qwen2ForCausalLM", 3584, 28, 4, 128, 18944),
    "Qwen2.5-72B": dense("qwen2", "Qwen2ForCausalLM", 8192, 64, 8, 128, 29568),
    "Qwen3-30B-A3B": dense(
        "qwen3_moe", "Qwen3MoeForCausalLM", 2048, 32, 4, 128, 6144, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=768,
    ),
    "GLM-Air": dense(
        "glm4_moe", "Glm4MoeForCausalLM", 4096, 96, 8, 128, 10944, **MIXTURE, n_routed_experts=8, n_shared_experts=1, moe_intermediate_size=1408,
    ),
    "DeepSeek-Lite": dense(
        "deepseek_v3", "DeepseekV3ForCausalLM", 2048, 16, 16, 64, 10944, **MIXTURE, **LATENT, n_routed_experts=8, n_shared_experts=2,
        moe_intermediate_size=1408,
    ),
}  # fmt: skip


def _matrices(config, layer):
    """By name, the outputs and inputs of one layer's matrices."""
    hidden, heads, size = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    keys = config["num_key_value_heads"] * size
    attention = {"q_proj": (heads * size, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    if "kv_lora_rank" in config:
        size = config["v_head_dim"]
        attention = {
            "q_proj": (heads * 192, hidden),
            "kv_a_proj_with_mqa": (576, hidden),
            "kv_b_proj": (heads * 256, 512),
        }
    attention["o_proj"] = (hidden, heads * size)
    widths = {"mlp": config["intermediate_size"]}
    experts = config.get("num_experts") or config.get("n_routed_experts")
    if experts and layer >= config.get("first_k_dense_replace", 0):
        width = config["moe_intermediate_size"]
        widths = {f"mlp.experts.{number}": width for number in range(experts)}
        if shared := config.get("n_shared_experts"):
            widths["mlp.shared_experts"] = shared * width
    found = {f"self_attn.{name}": shape for name, shape in attention.items()}
    for parent, width in widths.items():
        found |= {f"{parent}.{name}_proj": (width, hidden) for name in ("gate", "up")}
        found[f"{parent}.down_proj"] = (hidden, width)
    return found


def _packed(description, outputs, inputs):
    """The name, type and shape of a quantised weight."""
    method = description.get("quant_method", "modelopt")
    if method == "awq" or "awq" in description.get("packing_format", ""):
        return "qweight", "I32", [inputs, outputs * description["bits"] // 32]
    if method in ("gptq", "auto-round"):
        return "qweight", "I32", [inputs * description["bits"] // 32, outputs]
    if description.get("format") == "pack-quantized":
        bits = description["config_groups"]["group_0"]["weights"]["num_bits"]
        return "weight_packed", "I32", [outputs, inputs * bits // 32]
    if "fp4" in json.dumps(description).lower():
        return "weight" if method == "modelopt" else "weight_packed", "U8", [outputs, inputs // 2]
    return "weight", "I8" if description.get("format") == "int-quantized" else "F8_E4M3", [outputs, inputs]


def without_router(description):
    """The description of a mixture, whose routers keep 16 bits."""
    if not description:
        return description
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(8)]
    if "quantization" in description:
        return {**description, "quantization": {**description["quantization"], "exclude_modules": routers}}
    if description["quant_method"] == "auto-round":
        return {**description, "extra_config": {name: {"bits": 16} for name in routers}}
    return {**description, **dict.fromkeys(("ignore", "ignored_layers", "modules_to_not_convert"), routers)}


def write_quantized(folder, config, description, file=None, plain=()):
    """`file` takes the description in place of config.json. Layers whose names hold a word of `plain` keep 16 bits."""
    in_config = {"quantization_config": description} if description and not file else {}
    write_model(folder, **config, **in_config)
    if file:
        (folder / file).write_text(json.dumps(description))
    dtype = "BF16" if config["torch_dtype"] == "bfloat16" else "F16"
    tensors = {"model.embed_tokens.weight": (dtype, [config["vocab_size"], config["hidden_size"]])}
    for layer in range(config["num_hidden_layers"]):
        for name, shape in _matrices(config, layer).items():
            is_plain = not description or any(word in name for word in plain)
            suffix, *stored = ("weight", dtype, list(shape)) if is_plain else _packed(description, *shape)
            tensors[f"model.layers.{layer}.{name}.{suffix}"] = stored
    write_safetensors(folder / "model.safetensors", tensors)
    return folder
