"""Reads a model's dimensions and each layer's cache from a GGUF header."""

from types import NoneType
from typing import Any

from launcher.models.formats.gguf_drafters import drafting_method
from launcher.models.formats.gguf_header import Header
from launcher.models.formats.gguf_ollama import missing_keys, ollama_layout
from launcher.models.formats.gguf_task import ENCODERS, GgufTask
from launcher.models.model import LayerCache, RecurrentState, Shape
from launcher.models.shape import CONTEXT_WHEN_UNSTATED, MOST_LAYERS

# Where a header gives no pattern: one layer in so many is full, and the others slide. Any other
# architecture's window is ignored.
FULL_LAYER_PERIODS = {
    "afmoe": 4, "cohere2": 4, "cohere2moe": 4, "exaone-moe": 4, "exaone4": 4, "gemma2": 2, "gemma3": 6,
    "gemma3n": 5, "gpt-oss": 2, "laguna": 4, "limite": 4, "llama4": 4, "mellum": 4, "muse-glimmer": 4,
    "olmo2": 4, "plamo3": 8, "ricursive": 5, "smallthinker": 4,
}  # fmt: skip
FULL_LAYER_FIRST = ("cohere2moe", "laguna", "smallthinker")
WINDOWS_WHEN_UNSTATED = {"gemma2": 4096, "llama4": 8192}
FIXED_WINDOWS = {"llama4": 8192, "smallthinker": 4096}  # whatever the header says, unless that is zero
ATTENTION_INTERVALS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4, "minimax-01": 8}  # when unstated
RECURRENT_ONLY = ("mamba", "mamba2", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7")
RECURRENT_BESIDE_ATTENTION = ("falcon-h1",)
GEMMA_3N_CACHES = 20
# What backends look for in a config, by the header's name for it.
AS_CONFIG = {
    "leading_dense_block_count": "first_k_dense_replace",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "attention.indexer.key_length": "index_head_dim",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}


def read_gguf_config(header: Header) -> dict[str, Any]:
    config: dict[str, Any] = {
        key: number for name, key in AS_CONFIG.items() if (number := header.number(name))
    }
    betas = {name: header.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
    if header.get("rope.scaling.type") == "yarn" and all(
        type(b) in (float, NoneType) for b in betas.values()
    ):
        config["rope_scaling"] = {"rope_type": "yarn", **betas}
    has_types = header.kind == "bert" and header.metadata.get("tokenizer.ggml.token_type_count") == 2
    if has_types and GgufTask.KEY not in header.metadata:
        config["loses_token_types"] = True
    config["has_rope_sections"] = header.get("rope.dimension_sections") is not None
    # What an engine must know to load the file.
    config["tensor_types"] = header.tensor_types
    config["tokenizer"] = header.metadata.get("tokenizer.ggml.model")
    config["pre_tokenizer"] = header.metadata.get("tokenizer.ggml.pre")
    config["has_merged_gates"] = any(".ssm_beta_alpha." in tensor.name for tensor in header.tensors)
    config["ollama_layout"] = ollama_layout(header)
    config["missing_keys"] = missing_keys(header)
    return config


def read_gguf_shape(header: Header) -> Shape:
    # The last blocks may predict further tokens. They run only to speculate, with a cache of their own.
    layers = header.number("block_count") - header.number("nextn_predict_layers")
    if not layers and drafting_method(header):  # It has nothing else.
        layers = header.number("block_count")
    hidden, heads = header.number("embedding_length"), header.number("attention.head_count")
    if not 0 < layers <= MOST_LAYERS or not hidden:
        raise ValueError("it does not give a usable number of layers and hidden size")
    head_size = header.number("attention.key_length") or (hidden // heads if heads else 0)
    own = (
        GEMMA_3N_CACHES if header.kind == "gemma3n" else layers - header.number("attention.shared_kv_layers")
    )
    caches = tuple(_cache(header, n, head_size) for n in range(min(own, layers)) if _attends(header, n))
    sizes = _state_sizes(header, hidden, heads, head_size)
    states = tuple(RecurrentState(n, *sizes) for n in range(layers) if _is_recurrent(header, n))
    values = sum(cache.values for cache in caches)
    expanded = header.number("attention.key_length_mla") + header.number("attention.value_length_mla")
    scaling = header.get("rope.scaling.type")
    return Shape(
        layers,
        hidden,
        heads,
        header.number("attention.head_count_kv", heads),
        head_size,
        intermediate=header.number("feed_forward_length") or 4 * hidden,
        vocabulary=header.vocabulary,
        context=header.number("context_length") or CONTEXT_WHEN_UNSTATED,
        kv_bytes_per_token=2 * values,
        expanded_kv_bytes_per_token=2 * (len(caches) * heads * expanded or values),
        hybrid=bool(states),
        experts=header.number("expert_count"),
        rope_scaling=None if scaling in (None, "none") else str(scaling),
        caches=caches,
        states=states,
        active_experts=header.number("expert_used_count"),
        expert_intermediate=header.number("expert_feed_forward_length"),
    )


def _kv_heads(header: Header, layer: int) -> int:
    return header.at("attention.head_count_kv", layer, header.at("attention.head_count", layer))


def _attends(header: Header, layer: int) -> bool:
    if header.kind in RECURRENT_ONLY or header.kind in ENCODERS or not _kv_heads(header, layer):
        return False
    if header.get("attention.recurrent_layers") is not None:
        return not header.at("attention.recurrent_layers", layer)
    interval = header.number("full_attention_interval") or ATTENTION_INTERVALS.get(header.kind, 1)
    return (layer + 1) % interval == 0


def _is_recurrent(header: Header, layer: int) -> bool:
    if header.kind in RECURRENT_BESIDE_ATTENTION:
        return True
    is_feed_forward = header.kind.startswith("nemotron_h") and header.at("feed_forward_length", layer)
    # Deci's layers without attention keep nothing, and nor does an encoder.
    return not (_attends(header, layer) or is_feed_forward or header.kind in ("deci", *ENCODERS))


def _cache(header: Header, layer: int, head_size: int) -> LayerCache:
    window = _window(header, layer)
    key_size = head_size
    value_size = header.number("attention.value_length") or head_size
    if window:
        key_size = header.number("attention.key_length_swa") or key_size
        value_size = header.number("attention.value_length_swa") or value_size
    # Without this key, as in older files, latent attention is cached expanded.
    if header.number("attention.key_length_mla"):
        return LayerCache(layer, "latent", 1, key_size, window)
    heads, values = _kv_heads(header, layer), key_size + value_size
    if not window:
        return LayerCache(layer, "full", heads, values)
    return LayerCache(layer, "chunked" if header.kind == "llama4" else "sliding", heads, values, window)


def _window(header: Header, layer: int) -> int:
    """A layer's attention window in tokens; 0 if it reads every token."""
    pattern = "attention.sliding_window_pattern"
    window = header.number("attention.sliding_window", WINDOWS_WHEN_UNSTATED.get(header.kind, 0))
    if isinstance(header.get(pattern), list):
        slides = bool(header.at(pattern, layer))
    elif header.kind in FULL_LAYER_PERIODS:
        period = header.number(pattern, FULL_LAYER_PERIODS[header.kind])
        slides = not period or (layer if header.kind in FULL_LAYER_FIRST else layer + 1) % period != 0
    else:
        slides = header.kind == "lfm2"
    return FIXED_WINDOWS.get(header.kind, window) if slides and window else 0


def _state_sizes(header: Header, hidden: int, heads: int, head_size: int) -> tuple[int, int, int]:
    """The sizes of a recurrent state: its heads, its convolution's values, and its own values."""
    number = header.number
    if size := number("wkv.head_size"):  # RWKV
        return hidden // size, number("token_shift_count", 2) * hidden, hidden * size
    if length := number("shortconv.l_cache"):
        return 0, (length - 1) * hidden, 0
    steps = max(0, number("ssm.conv_kernel", 4) - 1)
    if size := number("kda.head_dim"):  # Kimi's delta attention
        return heads, 3 * steps * heads * size, heads * size * size
    if state := number("ssm.state_size"):  # Mamba and Gated DeltaNet
        inner, groups = number("ssm.inner_size"), number("ssm.group_count")
        return groups, steps * (inner + 2 * groups * state), inner * state
    return heads, 0, heads * head_size * head_size  # Linear attention keeps one matrix for each head.
