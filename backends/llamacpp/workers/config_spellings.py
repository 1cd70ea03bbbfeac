"""Tells llama.cpp's converter what transformers assumes, or spells differently.

The converter was written for each model's first config.json. A copy that transformers has saved lacks some
of those keys, and the converter then stops, or takes a default of its own.
"""

from typing import Any

SIGMOID_ROUTERS = """
    deepseek_v3 deepseek_v32 dots1 dots3_note_text exaone_moe glm4_moe_lite glm_moe_dsa kimi_linear
    minimax_m2 sarvam_mla
""".split()
ASSUMED: dict[str, dict[str, Any]] = {
    **{model_type: {"scoring_func": "sigmoid"} for model_type in SIGMOID_ROUTERS},
    "afmoe": {"score_func": "sigmoid", "route_norm": True},
    "cohere2": {"rotary_pct": 1.0},
    "solar_open": {"partial_rotary_factor": 1.0},
}


def add_spellings(config: dict[str, Any]) -> None:
    """Add to a language model's config, as transformers has read it."""
    for key, value in _implied(config).items():
        config.setdefault(key, value)
    model_type = config.get("model_type")
    if model_type == "falcon" and config.get("multi_query") and not config.get("new_decoder_architecture"):
        config["num_kv_heads"] = 1
    if model_type == "granitemoehybrid":  # transformers renames the kinds of layers as it reads them.
        config["layer_types"] = [kind.removeprefix("full_") for kind in config.get("layer_types") or ()]
    if config.get("kv_lora_rank") and config.get("q_lora_rank", 0) is None:
        config["q_lora_rank"] = 0  # Without the key, the engine goes by the number of layers.


def _implied(config: dict[str, Any]) -> dict[str, Any]:
    model_type = config.get("model_type")
    rotated = (config.get("rope_parameters") or {}).get("partial_rotary_factor", 1.0)
    if model_type == "gpt2":
        return {"n_ctx": config["n_positions"]}
    if model_type == "gpt_neox":
        return {"rotary_pct": rotated}
    if model_type == "falcon_h1":
        return {"head_dim": config["hidden_size"] // config["num_attention_heads"]}
    if model_type == "minimax_m2":
        return {**ASSUMED[model_type], "rotary_dim": int(config["head_dim"] * rotated)}
    if model_type == "glm4_moe_lite" and "mlp_layer_types" in config:
        return {**ASSUMED[model_type], "first_k_dense_replace": config["mlp_layer_types"].count("dense")}
    return ASSUMED.get(str(model_type), {})
