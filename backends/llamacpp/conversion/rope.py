"""A config's RoPE settings, in the one spelling that transformers turns all others into."""

import math
from collections.abc import Mapping
from typing import Any

from launcher.backend import Model

OLDER_TYPES = {"mrope": "default", "su": "longrope", "xdrope": "dynamic"}
OLDER_KEYS = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}
USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
YARN_KEYS = (*USUAL_YARN, "attention_factor", "mscale", "mscale_all_dim")


def rope_table(model: Model, layer_kind: str = "full_attention") -> dict[str, Any]:
    """The settings for one kind of layer. A key of YaRN's is None if it has its usual value."""
    config = model.text_config
    stated = _stated_table(config, layer_kind)
    table: dict[str, Any] = {}
    if layer_kind == "full_attention":
        for key, names in OLDER_KEYS.items():
            if values := [config[name] for name in names if config.get(name) is not None]:
                table[key] = values[0]
    table |= {key: value for key, value in stated.items() if key not in YARN_KEYS}
    if stated:
        kind = str(stated.get("rope_type") or stated.get("type") or "default")
        table["rope_type"] = OLDER_TYPES.get(kind, kind)
    if table.get("rope_type") == "yarn" and "long_factor" in table:  # as the first Phi-3 called it
        table["rope_type"] = "longrope"
    if table.get("rope_type") == "yarn":
        table |= _unusual_yarn(stated)
    elif table.get("rope_type") == "longrope" and stated.get("attention_factor") is not None:
        table["attention_factor"] = stated["attention_factor"]
    return table


def original_context(model: Model) -> int:
    """The length from which RoPE was scaled; 0 if the config gives none."""
    tables = (model.text_config, rope_table(model))
    stated = (table.get("original_max_position_embeddings") for table in tables)
    return next((length for length in stated if isinstance(length, int)), 0)


def _stated_table(config: Mapping[str, Any], layer_kind: str) -> Mapping[str, Any]:
    table = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(table, dict):
        return {}
    if any(isinstance(value, dict) for value in table.values()):
        own = table.get(layer_kind)
        return own if isinstance(own, dict) else {}
    return table if layer_kind == "full_attention" else {}


def _unusual_yarn(stated: Mapping[str, Any]) -> dict[str, Any]:
    yarn = {key: stated.get(key) for key in YARN_KEYS}
    for key, usual in USUAL_YARN.items():
        if yarn[key] == usual:
            yarn[key] = None
    if not yarn["mscale_all_dim"] or yarn["mscale"] == yarn["mscale_all_dim"]:
        yarn["mscale"] = None
    factor = stated.get("factor")
    scale = yarn["attention_factor"]
    if isinstance(factor, int | float) and isinstance(scale, int | float):
        usual_scale = 1 + 0.1 * math.log(max(1, factor))
        if math.isclose(scale, usual_scale, rel_tol=1e-4):
            yarn["attention_factor"] = None
    return yarn
