"""A model of each kind of cache, with the dimensions of a published one."""

from support.real_shapes import REAL_SHAPES, shape

DELTA_NET = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}

# By architecture. Experts keep no cache, so the mixtures have only a few.
CACHE_SHAPES = {
    "LlamaForCausalLM": REAL_SHAPES["Llama-3.1-8B"],
    "Qwen2ForCausalLM": shape("qwen2", 36, 2048, 16, 2, 11008, 151936, 32768, sliding_window=32768, use_sliding_window=False),
    "MistralForCausalLM": shape("mistral", 32, 4096, 32, 8, 14336, 32000, 32768, sliding_window=4096),
    "Gemma2ForCausalLM": shape("gemma2", 42, 3584, 16, 8, 14336, 256000, 8192, head_dim=256, sliding_window=4096),
    "Gemma3ForCausalLM": REAL_SHAPES["gemma-3-4b"],
    "Gemma4ForCausalLM": shape(
        "gemma4_text", 60, 5376, 32, 16, 21504, 262144, 262144, head_dim=256, global_head_dim=512,
        num_global_key_value_heads=4, attention_k_eq_v=True, sliding_window=1024, hidden_size_per_layer_input=0,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 10,
    ),
    "GptOssForCausalLM": shape("gpt_oss", 24, 2880, 64, 8, 3072, 201088, 131072, head_dim=64, sliding_window=128, num_local_experts=8),
    "Cohere2ForCausalLM": shape("cohere2", 32, 4096, 32, 8, 14336, 256000, 132096, sliding_window=4096),
    "Llama4ForCausalLM": shape("llama4_text", 48, 5120, 40, 8, 8192, 202048, 262144, attention_chunk_size=8192, num_local_experts=2),
    "DeepseekV3ForCausalLM": shape("deepseek_v3", 27, 2048, 16, 16, 11264, 102400, 131072, **LATENT, n_routed_experts=16, moe_intermediate_size=1408),
    "Qwen3NextForCausalLM": shape("qwen3_next", 48, 2048, 16, 2, 5120, 151936, 262144, **DELTA_NET, num_experts=16),
    "Qwen3_5ForCausalLM": {**REAL_SHAPES["Qwen3.5-4B"], **DELTA_NET, "mamba_ssm_dtype": "float32"},
    "NemotronHForCausalLM": shape(
        "nemotron_h", 52, 4096, 32, 8, 21504, 131072, 131072, mamba_num_heads=128, mamba_head_dim=64, ssm_state_size=128, n_groups=8,
        hybrid_override_pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    ),
    "GraniteMoeHybridForCausalLM": shape(
        "granitemoehybrid", 40, 2048, 32, 8, 8192, 100352, 131072, mamba_n_heads=64, mamba_d_head=64, mamba_d_state=128,
        layer_types=["attention" if layer % 10 == 5 else "mamba" for layer in range(40)], num_local_experts=0, num_experts_per_tok=0,
    ),
    "Lfm2ForCausalLM": shape("lfm2", 16, 2048, 32, 8, 12288, 65536, 128000, conv_L_cache=3, conv_dim=2048, block_dim=2048, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
    "JambaForCausalLM": shape("jamba", 32, 4096, 32, 8, 14336, 65536, 262144, num_experts=2),
    "FalconH1ForCausalLM": shape(
        "falcon_h1", 44, 3072, 12, 2, 12288, 130048, 262144, head_dim=128, mamba_d_ssm=3072, mamba_n_heads=24, mamba_d_head=128, mamba_d_state=256,
    ),
}  # fmt: skip
