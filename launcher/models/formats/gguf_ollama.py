"""Recognises the layouts of Ollama's own converter, which Ollama translates each time it loads a file."""

from launcher.models.formats.gguf_header import Header

# Ollama's name for an architecture, and the one that other programs use.
ARCHITECTURES = {
    "deepseekocr": "deepseek2-ocr",
    "glm4moelite": "deepseek2",
    "glmocr": "glm4",
    "gptoss": "gpt-oss",
    "nemotron_h_omni": "nemotron_h_moe",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
}
ENCODER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
# By architecture: keys, and the endings of tensors' names, that only Ollama writes.
QWEN_KEYS = ("image_token_id", "ssm.v_head_reordered", "rope.mrope_interleaved")
KEYS = {
    "laguna": ("rope.swa.dimension_count", "rope.swa.freq_base"),
    "mistral3": ("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"),
    "qwen35": QWEN_KEYS,
    "qwen35moe": QWEN_KEYS,
}
TENSORS = {
    "gemma3": ("dense.0.weight",),  # EmbeddingGemma
    "laguna": (".attn_g.weight",),
    "lfm2": ("output_norm.weight",),
    "nemotron_h_moe": (".ffn_latent_in.weight",),
    "qwen3next": (".ssm_dt",),
}
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
LLAMA_3_FIRST_TOKEN = 128000
GEMMA_3_LONG_CONTEXT = 131072


def ollama_layout(header: Header) -> str | None:
    """What shows a layout that only Ollama reads, in words. None for any other file."""
    kind = header.kind
    shapes = {tensor.name: tensor.shape for tensor in header.tensors}
    if kind in ARCHITECTURES:
        return f"the architecture {kind} in place of {ARCHITECTURES[kind]}"
    has_encoder = any(name.startswith(ENCODER_TENSORS) for name in shapes)
    if has_encoder or header.get("vision.block_count") is not None:
        return "its image encoder in the same file"
    for key in KEYS.get(kind, ()):
        if header.get(key) is not None:
            return f"the key {kind}.{key}"
    for name in shapes:
        if name.endswith(TENSORS.get(kind, ())) or name.startswith("mtp."):
            return f"the tensor {name}"
    if kind in ("gemma3", "gemma3n"):
        rows = {name: shapes[name][-1] for name in EMBEDDINGS if shapes.get(name)}
        tokens = max([header.vocabulary, *rows.values()])
        for name, count in rows.items():
            if count < tokens:
                return f"{tokens} tokens, and {count} rows in {name}"
    return _tokenizer_layout(header)


def _tokenizer_layout(header: Header) -> str | None:
    tokenizer = header.metadata.get("tokenizer.ggml.model")
    if header.kind == "gemma4" and tokenizer == "llama":
        return "a SentencePiece tokenizer in place of Gemma 4's own"
    if "tokenizer.ggml.precompiled_charsmap" in header.text_arrays:
        return "its tokenizer's table of characters as text"
    return None


def missing_keys(header: Header) -> dict[str, str | float]:
    """The keys that a file lacks or has under another name, with their values. An engine can be told them."""
    metadata = header.metadata
    is_llama_3 = header.kind == "llama" and metadata.get("tokenizer.ggml.bos_token_id") == LLAMA_3_FIRST_TOKEN
    if is_llama_3 and metadata.get("tokenizer.ggml.pre") in (None, "", "default"):
        return {"tokenizer.ggml.pre": "llama-bpe"}
    if header.kind != "gemma3":
        return {}
    usual: dict[str, str | float] = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": float(header.get("rope.global.freq_base") or 1e6),
    }
    if local_base := header.get("rope.local.freq_base"):
        usual["rope.freq_base_swa"] = float(local_base)
    is_ollamas = local_base or header.get("attention.layer_norm_rms_epsilon") is None
    if is_ollamas and header.number("context_length") >= GEMMA_3_LONG_CONTEXT:
        usual |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return {f"gemma3.{key}": value for key, value in usual.items() if header.get(key) is None}
