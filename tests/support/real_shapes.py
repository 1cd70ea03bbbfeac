"""The dimensions of published models, as arguments for transformers' config classes."""


def shape(model_type, layers, hidden, heads, kv_heads, intermediate, vocabulary, context, **more):
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": intermediate,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        **more,
    }


TIED = {"tie_word_embeddings": True}
GEMMA = {"head_dim": 256, "sliding_window": 512}
REAL_SHAPES = {
    "SmolLM2-135M": shape("llama", 30, 576, 9, 3, 1536, 49152, 8192, **TIED),
    "gemma-3-270m": shape("gemma3_text", 18, 640, 4, 1, 2048, 262144, 32768, **GEMMA),
    "gemma-3-1b": shape("gemma3_text", 26, 1152, 4, 1, 6912, 262144, 32768, **GEMMA),
    "granite-3.1-1b-a400m": shape(
        "granitemoe", 24, 1024, 16, 8, 512, 49155, 131072, num_local_experts=32, num_experts_per_tok=8, **TIED
    ),
    "Qwen3.5-0.8B": shape(
        "qwen3_5_text", 24, 1024, 8, 2, 3584, 248320, 262144, linear_num_value_heads=16, **TIED
    ),
    "opt-1.3b": shape("opt", 24, 2048, 32, 32, 8192, 50272, 2048, ffn_dim=8192, dtype="float16"),
    "Llama-3.2-1B": shape("llama", 16, 2048, 32, 8, 8192, 128256, 131072, **TIED),
    "Llama-3.1-8B": shape("llama", 32, 4096, 32, 8, 14336, 128256, 131072),
    "gemma-3-4b": shape(
        "gemma3_text", 34, 2560, 8, 4, 10240, 262208, 131072, head_dim=256, sliding_window=1024
    ),
    "OLMoE-1B-7B": shape("olmoe", 16, 2048, 16, 16, 1024, 50304, 4096, num_experts=64, num_experts_per_tok=8),
    "Qwen3.5-4B": shape("qwen3_5_text", 32, 2560, 16, 4, 9216, 248320, 262144, **TIED),
}
