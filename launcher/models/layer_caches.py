"""Reads from a config what each layer keeps between tokens: a KV cache, or a recurrent state."""

from collections.abc import Iterator
from typing import Any

from launcher.models.config_values import ConfigValues
from launcher.models.model import LayerCache, RecurrentState

LAYER_KIND_KEYS = "layer_types layers_block_type block_types hybrid_override_pattern attn_type_list".split()
WITHOUT_STATE = ("-", "E", "mlp", "moe")  # feed-forward layers, as Nemotron-H writes them
# Where a config lists no kinds: every nth layer is full, and the others slide.
FULL_LAYER_PERIODS = {
    "gemma2": 2,
    "gemma3_text": 6,
    "gemma3n_text": 5,
    "cohere2": 4,
    "gpt_oss": 2,
    "olmo3": 4,
}
LLAMA4_PERIOD = 4
SLIDING_IN_EVERY_LAYER = ("mistral", "mixtral", "ministral", "phi3", "phimoe", "starcoder2")
RECURRENT_IN_EVERY_LAYER = ("falcon_h1",)


def layer_caches(
    config: ConfigValues, layers: int, kv_heads: int, head_size: int
) -> tuple[tuple[LayerCache, ...], tuple[RecurrentState, ...]]:
    kinds = _kinds(config, layers) if kv_heads else ["recurrent"] * layers
    # The last layers may read earlier ones' cache.
    own = range(layers - config.number("num_kv_shared_layers"))
    caches = [_cache(config, n, kinds[n], kv_heads, head_size) for n in own if _attends(kinds[n])]
    is_everywhere = config.get("model_type") in RECURRENT_IN_EVERY_LAYER
    recurrent = [n for n, kind in enumerate(kinds) if is_everywhere or _is_recurrent(kind)]
    sizes = _state_sizes(config, head_size) if recurrent else (0, 0, 0)
    return tuple(caches), tuple(RecurrentState(layer, *sizes) for layer in recurrent)


def _kinds(config: ConfigValues, layers: int) -> list[Any]:
    """The kind of each layer. Configs say in many ways which layers attend, and which of those slide."""
    for key in LAYER_KIND_KEYS:
        if (kinds := config.get(key)) and isinstance(kinds, list | str):
            return [kinds[layer % len(kinds)] for layer in range(layers)]
    attending = set(_attention_layers(config, layers))
    return [_attention_kind(config, n) if n in attending else "recurrent" for n in range(layers)]


def _attention_layers(config: ConfigValues, layers: int) -> Iterator[int]:
    every = range(layers)
    for key in ("attn_layer_indices", "full_attn_idxs"):
        if isinstance(listed := config.get(key), list):
            return (layer for layer in every if layer in listed)
    if isinstance(linear := config.get("linear_attn_config"), dict):
        return (layer for layer in every if layer + 1 in linear.get("full_attn_layers", ()))
    if period := config.number("attn_layer_period"):
        return (layer for layer in every if layer % period == config.number("attn_layer_offset"))
    interval = config.number("full_attention_interval") or 1
    return (layer for layer in every if (layer + 1) % interval == 0)


def _attention_kind(config: ConfigValues, layer: int) -> str:
    if config.number("attention_chunk_size"):
        return "chunked_attention" if (layer + 1) % LLAMA4_PERIOD else "full_attention"
    pattern = config.get("sliding_window_pattern")
    model_type = config.get("model_type")
    if isinstance(pattern, str) and pattern:  # "LLLG": local, and global
        slides = pattern[layer % len(pattern)] == "L"
    elif period := config.number("sliding_window_pattern") or FULL_LAYER_PERIODS.get(model_type):
        slides = (layer + 1) % period != 0
    elif "use_sliding_window" in config.stated:
        slides = config.get("use_sliding_window") and layer >= config.number("max_window_layers")
    else:
        slides = model_type in SLIDING_IN_EVERY_LAYER
    return "sliding_attention" if slides else "full_attention"


def _attends(kind: Any) -> bool:
    return kind in ("*", 1, "hybrid") or ("attention" in str(kind) and "linear" not in str(kind))


def _is_recurrent(kind: Any) -> bool:
    return kind == "hybrid" or not (_attends(kind) or kind in WITHOUT_STATE)


def _cache(config: ConfigValues, layer: int, kind: Any, kv_heads: int, head_size: int) -> LayerCache:
    if latent := config.number("kv_lora_rank"):
        return LayerCache(layer, "latent", 1, latent + config.number("qk_rope_head_dim"))
    own = _own_numbers(config, layer)
    if kind == "full_attention":
        kv_heads = config.number("num_global_key_value_heads") or kv_heads
        head_size = config.number("global_head_dim") or head_size
    heads = own.number("kv_heads") or kv_heads
    key_size = own.number("head_size") or head_size
    values = key_size + (own.number("v_head_dim") or config.number("v_head_dim") or key_size)
    if kind == "sliding_attention" and (window := config.number("window")):
        return LayerCache(layer, "sliding", heads, values, window)
    if kind == "chunked_attention" and (window := config.number("attention_chunk_size")):
        return LayerCache(layer, "chunked", heads, values, window)
    return LayerCache(layer, "full", heads, values)


def _own_numbers(config: ConfigValues, layer: int) -> ConfigValues:
    tables = config.get("per_layer_config")
    own = None
    if isinstance(tables, dict):
        own = {str(key).lstrip("0"): table for key, table in tables.items()}.get(str(layer).lstrip("0"))
    return ConfigValues(own if isinstance(own, dict) else {})


def _state_sizes(config: ConfigValues, head_size: int) -> tuple[int, int, int]:
    """The sizes of a recurrent state: its heads, its convolution's values, and its own values."""
    number = config.number
    if value_heads := number("linear_num_value_heads"):  # Gated DeltaNet
        key_heads, key_size = number("linear_num_key_heads"), number("linear_key_head_dim")
        inner = value_heads * number("linear_value_head_dim")
        steps = max(0, number("linear_conv_kernel_dim") - 1)
        return key_heads, steps * (inner + 2 * key_heads * key_size), inner * key_size
    if isinstance(linear := config.get("linear_attn_config"), dict):  # Kimi's delta attention
        own = ConfigValues(linear).number
        heads = own("heads")
        size = own("head_size")
        steps = max(0, own("short_conv_kernel_size") - 1)
        return heads, 3 * steps * heads * size, heads * size * size
    steps = max(0, number("convolution") - 1)
    heads = number("state_heads")
    if state := number("state_size"):  # Mamba 1 and 2
        stated = number("mamba_d_ssm") or heads * number("mamba_head_dim")
        inner = stated or number("expansion") * number("hidden")
        return heads, steps * (inner + 2 * number("state_groups") * state), inner * state
    if steps:  # A short convolution alone
        return 0, steps * number("hidden"), 0
    # Linear attention keeps one matrix for each head.
    return number("heads"), 0, number("heads") * head_size * head_size
