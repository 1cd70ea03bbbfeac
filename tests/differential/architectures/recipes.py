"""The sizes of the miniatures, and what each architecture needs beyond them."""

VOCABULARY = 259
WINDOW = 8
UNSTATED = "unstated"  # as the value of a trial that leaves a key to transformers
ALIKE = 0.05  # standard deviations of the logits. llama.cpp takes GELU from a table of 16-bit values.
SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "swa_num_attention_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "swa_num_key_value_heads"), 2),
    **dict.fromkeys(("head_dim", "swa_head_dim", "query_pre_attn_scalar"), 16),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), 1024),
    **dict.fromkeys(("sliding_window", "sliding_window_size", "attention_chunk_size"), WINDOW),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "dense_intermediate_size"), 96),
    **dict.fromkeys(
        """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size share_expert_dim
        moe_shared_expert_intermediate_size shared_experts_intermediate_size moe_hidden_size""".split(),
        48,
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "num_experts_per_token"), 2),
    **{"n_group": 1, "topk_group": 1, "max_window_layers": 2, "original_max_position_embeddings": 256},
    **{
        "kv_lora_rank": 32,
        "q_lora_rank": 24,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
    **{"index_head_dim": 32, "index_n_heads": 2},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_head_dim": 16, "linear_num_heads": 4},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16, "mamba_d_ssm": 128},
    **{"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "state_size": 16, "chunk_size": 16},
    **{"hidden_size_per_layer_input": 16, "laurel_rank": 8, "router_hidden_size": 16},
}
TOWER_SIZES = {
    **dict.fromkeys(("depth", "num_hidden_layers", "num_layers"), 1),
    **dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size", "out_hidden_size"), 64),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 4),
}

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
ALTERNATING = {"layer_types": [SLIDING, FULL] * 2}
CONVOLUTIONS = {"layer_types": ["conv", "conv", FULL, "conv"]}
# Published caps are too high for a miniature's logits to reach.
CAPS = {"final_logit_softcapping": 3.0}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32}
GEMMA_27B = {"head_dim": 32, "query_pre_attn_scalar": 16}
GEMMA_3N = {"hidden_size_per_layer_input": 256, "laurel_rank": 64, "intermediate_size": 1024}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
LLAMA4 = {"attention_chunk_size": 8192}
HUNYUAN = {
    "head_dim": 16,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 1.0, "alpha": 1000.0},
}
INKLING = {
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    "unpadded_vocab_size": VOCABULARY,
    "n_layers_per_attn_res_block": 2,
}


def sections(*sizes, **more):
    """RoPE with parts for an image's time, height and width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sizes, **more}}


# "TYPE@KEY=N": llama.cpp tells such a model from the others of its type, and computes it differently.
RECIPES = {
    "afmoe": {"mup_enabled": True},
    "bamba": {"attn_layer_indices": [2]},
    "bitnet": {"tie_word_embeddings": True},
    "chameleon": {
        "vocabulary_map": {},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 4},
    },
    "cohere@num_hidden_layers=64": {"num_hidden_layers": 64, "use_qk_norm": True},
    "cohere2_moe": {"expert_selection_fn": "sigmoid", "prefix_dense_intermediate_size": 96, "num_shared_experts": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {**ROUTED, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "deepseek_v3": {"first_k_dense_replace": 1},
    "deepseek_v32": {"first_k_dense_replace": 1, "index_head_dim": 128},
    "dots1": {**ROUTED, "num_key_value_heads": 4, "max_window_layers": 4},
    "ernie4_5_moe": {"intermediate_size": 192},
    "exaone4": {"sliding_window": None, "layer_types": [FULL] * 4},
    "exaone4@num_hidden_layers=64": {"num_hidden_layers": 64},
    "falcon_h1": {"mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "flint": {"no_rope_layer_indices": [1, 3], "router_expert_bias": False, "score_function": "sigmoid", **ALTERNATING},
    "gemma2": {**GEMMA, **CAPS, "attn_logit_softcapping": 3.0},
    "gemma2@num_hidden_layers=46": {**GEMMA_27B, **CAPS, "attn_logit_softcapping": 3.0, "num_hidden_layers": 46},
    "gemma3_text": {**GEMMA, "num_hidden_layers": 6},
    "gemma3_text@num_hidden_layers=62": {**GEMMA_27B, "num_hidden_layers": 62},
    "gemma3n_text": {**GEMMA_3N, "num_hidden_layers": 11, "num_kv_shared_layers": 0},
    "gemma4_text": {"global_head_dim": 32, **ALTERNATING},
    "gemma4_text@enable_moe_block=True": {
        "global_head_dim": 32, **ALTERNATING, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    "gemma4_unified_text": {"global_head_dim": 32, **ALTERNATING},
    "glm4v_text": sections(2, 1, 1, partial_rotary_factor=0.5),
    "glm4v_moe_text": sections(2, 1, 1, partial_rotary_factor=0.5),
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "glm_moe_dsa": {"first_k_dense_replace": 1, "index_head_dim": 128},
    "glm_ocr_text": sections(2, 3, 3, partial_rotary_factor=1.0),
    "gpt_oss": {
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256
        }
    },
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "attention", "mamba"], "position_embedding_type": "nope"},
    "granitemoehybrid@position_embedding_type=rope": {
        "layer_types": ["attention"] * 4, "position_embedding_type": "rope", "num_local_experts": 0,
        "num_experts_per_tok": 0, "shared_intermediate_size": 96,
    },
    "hunyuan_v1_dense": HUNYUAN,
    "hunyuan_v1_moe": {**HUNYUAN, "hidden_size": 256, "num_attention_heads": 2, "head_dim": 128, "moe_topk": [2] * 4, "moe_intermediate_size": [96] * 4, "num_shared_expert": [1] * 4},
    "hunyuan_vl_text": {**HUNYUAN, **sections(2, 2, 2, 2, **HUNYUAN["rope_parameters"])},
    "inkling2_loop_text": {**INKLING, "loop_layer_index_start": 0, "loop_layer_index_end": 2},
    "inkling2_text": INKLING,
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "laguna": {"layer_types": [FULL, SLIDING, SLIDING, SLIDING]},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS,
    "lfm3": {"layer_types": ["conv", SLIDING, FULL, "conv"]},
    "llama4_text": LLAMA4,
    "llama4_text@num_local_experts=128": {**LLAMA4, "num_local_experts": 128, "use_qk_norm": False},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2},
    "mellum": ALTERNATING,
    "mistral": {"sliding_window": None},
    "mistral4": {"head_dim": 24},
    "mixtral": {"head_dim": 16},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mamba"], "n_groups": 2},
    "olmoe": {"num_key_value_heads": 4},
    "paddleocr_vl_text": sections(2, 3, 3),
    "phi": {"num_key_value_heads": 4, "intermediate_size": 256},
    "phimoe": {"architectures": ["PhiMoEForCausalLM"], "attention_bias": True, "lm_head_bias": True, "original_max_position_embeddings": 1024},
    "qwen2_5_vl_text": sections(2, 3, 3),
    "qwen2_vl_text": sections(2, 3, 3),
    "qwen3_5_moe_text": {"head_dim": 32, **sections(2, 1, 1, partial_rotary_factor=0.25)},
    "qwen3_5_text": {"head_dim": 32, **sections(2, 1, 1, partial_rotary_factor=0.25)},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_vl_moe_text": {"head_dim": 16, **sections(3, 3, 2)},
    "qwen3_vl_text": sections(3, 3, 2),
    "smollm3": {"sliding_window": WINDOW},
    "step3p5": {"sliding_window": WINDOW, **ALTERNATING},
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip

# "TYPE+NAME": further miniatures to serve. These have a key that upstream's converter would lose.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "window": {"sliding_window": WINDOW},
    "yarn": {"rope_scaling": {**YARN, "attention_factor": 1.5, "beta_fast": 4.0}},
    "base": {"rope_theta": 50.0},
    # The kernels of the engines for GPUs take no smaller heads.
    "wide": {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "moe_intermediate_size": 128},
    "latent": {
        "hidden_size": 256,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 128,
        "intermediate_size": 256,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        # Published configs state these, and vLLM and lmdeploy read them.
        **{
            "first_k_dense_replace": 1,
            "moe_layer_freq": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
    },
    "recurrent": {
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "head_dim": 256,
        "full_attention_interval": 4,
    },
}
