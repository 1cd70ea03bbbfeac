"""A model's dimensions, from a config in any of the spellings that are in use."""

from collections.abc import Mapping, Sequence
from typing import Any

from launcher.errors import StokerError
from launcher.models.families import family
from launcher.models.model import Shape

TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
CONTEXT_SPELLINGS = """
    max_position_embeddings n_positions seq_length max_seq_len max_sequence_length model_max_length
""".split()
SPELLINGS: dict[str, Sequence[str]] = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "kv_n_heads"),
    "head_size": ("head_dim", "attention_head_dim", "kv_channels"),
    "intermediate": ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner"),
    "vocabulary": ("padded_vocab_size", "vocab_size"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "context": CONTEXT_SPELLINGS,
}
# A switch that turns grouped attention on, and the key that then counts the groups.
GROUP_SWITCHES = {
    "multi_query_attention": "multi_query_group_num",
    "group_query_attention": "num_query_groups",
}
LAYER_KIND_KEYS = "layer_types layers_block_type block_types hybrid_override_pattern attn_type_list".split()
CONTEXT_WHEN_UNSTATED = 2048
MOST_LAYERS = 10_000


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in TEXT_CONFIGS:
        if isinstance(nested := config.get(key), dict):
            return text_config({"model_type": family(str(config.get("model_type"))).text_type, **nested})
    return config


def read_shape(text: Mapping[str, Any]) -> Shape:
    config = _Config(text)
    layers = config.number("layers") or len(text.get("layers_block_type") or ())
    hidden, heads = config.number("hidden"), config.number("heads")
    if not 0 < layers <= MOST_LAYERS or not hidden:
        message = "config.json does not give a usable number of layers and hidden size."
        raise StokerError("config-invalid", message)
    kv_heads = _kv_heads(config, heads)
    head_size = config.number("head_size") or (hidden // heads if heads else 0)
    attending = _attention_layers(config, layers) if heads else []
    caching = [layer for layer in attending if layer < layers - config.number("num_kv_shared_layers")]

    if latent := config.number("kv_lora_rank"):
        rotary = config.number("qk_rope_head_dim")
        per_head = config.number("qk_nope_head_dim") + rotary + config.number("v_head_dim")
        values, expanded = len(caching) * (latent + rotary), len(caching) * heads * per_head
    else:
        values = expanded = sum(_cached_values(text, layer, kv_heads, head_size) for layer in caching)
    return Shape(
        layers,
        hidden,
        heads,
        kv_heads,
        head_size,
        intermediate=config.number("intermediate") or 4 * hidden,
        vocabulary=config.number("vocabulary"),
        context=config.number("context") or CONTEXT_WHEN_UNSTATED,
        kv_bytes_per_token=2 * values,
        expanded_kv_bytes_per_token=2 * expanded,
        hybrid=len(attending) < layers or any(key.startswith("mamba") for key in text),
        experts=config.number("experts"),
        rope_scaling=_rope_scaling(text),
    )


class _Config:
    """A config over its class's defaults, which a saved config leaves out."""

    def __init__(self, text: Mapping[str, Any]) -> None:
        attention = text.get("attn_config")
        self.stated = {**(attention if isinstance(attention, dict) else {}), **text}
        defaults = family(str(text.get("model_type"))).defaults
        self._defaults = {key: value for key, value in defaults.items() if key not in self.stated}

    def get(self, key: str) -> Any:
        return self.stated.get(key, self._defaults.get(key))

    def number(self, meaning: str) -> int:
        """Zero when the config does not say. Of a list with one value a layer, the largest."""
        keys = SPELLINGS.get(meaning, (meaning,))
        for key, value in [(key, table.get(key)) for table in (self.stated, self._defaults) for key in keys]:
            numbers: list[Any] = value if isinstance(value, list) else [value]
            if value is None or not numbers:
                continue
            if not all(isinstance(number, int | float) and abs(number) < 2**40 for number in numbers):
                message = f"config.json has {value!r} for {key}, where a number belongs."
                raise StokerError("config-invalid", message)
            return max(0, int(max(numbers)))
        return 0


def _kv_heads(config: _Config, heads: int) -> int:
    for switch, groups in GROUP_SWITCHES.items():
        if config.get(switch):
            return config.number(groups) or 1
    is_multi_query = config.get("multi_query") or config.get("attn_type") == "multiquery_attention"
    if is_multi_query and not config.get("new_decoder_architecture") and not config.get("n_head_kv"):
        return 1
    return config.number("kv_heads") or heads


def _attention_layers(config: _Config, layers: int) -> list[int]:
    """Hybrid models say in many ways which layers attend; the rest are recurrent or feed-forward."""
    every = range(layers)
    for key in LAYER_KIND_KEYS:
        if (kinds := config.get(key)) and isinstance(kinds, list | str):
            return [layer for layer in every if _attends(kinds[layer % len(kinds)])]
    for key in ("attn_layer_indices", "full_attn_idxs"):
        if isinstance(listed := config.get(key), list):
            return [layer for layer in every if layer in listed]
    if isinstance(linear := config.get("linear_attn_config"), dict):
        return [layer for layer in every if layer + 1 in linear.get("full_attn_layers", ())]
    if period := config.number("attn_layer_period"):
        return [layer for layer in every if layer % period == config.number("attn_layer_offset")]
    interval = config.number("full_attention_interval") or 1
    return [layer for layer in every if (layer + 1) % interval == 0]


def _attends(kind: Any) -> bool:
    return kind in ("*", 1, "hybrid") or ("attention" in str(kind) and "linear" not in str(kind))


def _cached_values(text: Mapping[str, Any], layer: int, kv_heads: int, head_size: int) -> int:
    overrides = text.get("per_layer_config") or {}
    own: dict[str, Any] = next((table for key, table in overrides.items() if int(key) == layer), {})
    if (kinds := text.get("layer_types")) and kinds[layer % len(kinds)] == "full_attention":
        wider = {
            "head_dim": text.get("global_head_dim"),
            "num_key_value_heads": text.get("num_global_key_value_heads"),
        }
        own = wider | own
    key_size = own.get("head_dim") or head_size
    return int(
        (own.get("num_key_value_heads") or kv_heads) * (key_size + (text.get("v_head_dim") or key_size))
    )


def _rope_scaling(text: Mapping[str, Any]) -> str | None:
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    kind = (rope.get("rope_type") or rope.get("type")) if isinstance(rope, dict) else None
    return None if kind in (None, "default") else str(kind)
