"""A model's dimensions, from a config in any of the spellings that are in use."""

from collections.abc import Mapping
from typing import Any

from launcher.errors import StokerError
from launcher.models.config_values import ConfigValues
from launcher.models.families import POSITIONS_AFTER_PADDING, family
from launcher.models.layer_caches import layer_caches
from launcher.models.model import Shape

TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
# A switch that turns grouped attention on, and the key that then counts the groups.
GROUP_SWITCHES = {
    "multi_query_attention": "multi_query_group_num",
    "group_query_attention": "num_query_groups",
}
CONTEXT_WHEN_UNSTATED = 2048
MOST_LAYERS = 10_000


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in TEXT_CONFIGS:
        if isinstance(nested := config.get(key), dict):
            return text_config({"model_type": family(str(config.get("model_type"))).text_type, **nested})
    return config


def read_shape(text: Mapping[str, Any]) -> Shape:
    config = ConfigValues(text)
    layers = config.number("layers") or len(text.get("layers_block_type") or ())
    hidden, heads = config.number("hidden"), config.number("heads")
    if not 0 < layers <= MOST_LAYERS or not hidden:
        message = "config.json does not give a usable number of layers and hidden size."
        raise StokerError("config-invalid", message)
    kv_heads = _kv_heads(config, heads)
    head_size = config.number("head_size") or (hidden // heads if heads else 0)
    caches, states = layer_caches(config, layers, kv_heads if heads else 0, head_size)
    values = expanded = sum(cache.values for cache in caches)
    if config.number("kv_lora_rank"):
        per_head = sum(map(config.number, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")))
        expanded = len(caches) * heads * per_head
    return Shape(
        layers,
        hidden,
        heads,
        kv_heads,
        head_size,
        intermediate=config.number("intermediate") or 4 * hidden,
        vocabulary=config.number("vocabulary"),
        context=_positions(config) or CONTEXT_WHEN_UNSTATED,
        kv_bytes_per_token=2 * values,
        expanded_kv_bytes_per_token=2 * expanded,
        hybrid=bool(states) or any(key.startswith("mamba") for key in text),
        experts=config.number("experts"),
        rope_scaling=_rope_scaling(text),
        caches=caches,
        states=states,
        active_experts=config.number("active_experts"),
        expert_intermediate=config.number("moe_intermediate_size"),
    )


def _positions(config: ConfigValues) -> int:
    positions = config.number("context")
    if config.get("model_type") in POSITIONS_AFTER_PADDING:
        padding = 1 if config.get("pad_token_id") is None else config.number("pad_token_id")
        return max(0, positions - padding - 1)
    return positions


def _kv_heads(config: ConfigValues, heads: int) -> int:
    for switch, groups in GROUP_SWITCHES.items():
        if config.get(switch):
            return config.number(groups) or 1
    is_multi_query = config.get("multi_query") or config.get("attn_type") == "multiquery_attention"
    if is_multi_query and not config.get("new_decoder_architecture") and not config.get("n_head_kv"):
        return 1
    return config.number("kv_heads") or heads


def _rope_scaling(text: Mapping[str, Any]) -> str | None:
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    kind = (rope.get("rope_type") or rope.get("type")) if isinstance(rope, dict) else None
    return None if kind in (None, "default") else str(kind)
