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


REAL_SHAPES = {
    "opt-1.3b": shape("opt", 24, 2048, 32, 32, 8192, 50272, 2048, ffn_dim=8192, dtype="float16"),
    "Llama-3.2-1B": shape("llama", 16, 2048, 32, 8, 8192, 128256, 131072, tie_word_embeddings=True),
    "Llama-3.1-8B": shape("llama", 32, 4096, 32, 8, 14336, 128256, 131072),
    "gemma-3-4b": shape(
        "gemma3_text", 34, 2560, 8, 4, 10240, 262208, 131072, head_dim=256, sliding_window=1024
    ),
    "OLMoE-1B-7B": shape("olmoe", 16, 2048, 16, 16, 1024, 50304, 4096, num_experts=64, num_experts_per_tok=8),
    "Qwen3.5-4B": shape("qwen3_5_text", 32, 2560, 16, 4, 9216, 248320, 262144, tie_word_embeddings=True),
}
