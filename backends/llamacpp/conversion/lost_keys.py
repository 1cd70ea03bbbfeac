"""Finds the keys of a config that transformers follows and llama.cpp would not.

llamacpp-keys.json has a rule for each key that was lost when it was changed in a miniature of the
architecture. tests/differential/architectures makes that table.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from launcher.backend import Model

from .rope import YARN_KEYS, original_context, rope_table

TABLE = Path(__file__).parents[2] / "architectures" / "llamacpp-keys.json"
# Other names for one thing. The forms of GELU differ by less than the rounding of llama.cpp's own.
SYNONYMS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh", "gelu_accurate"), "gelu"),
    **dict.fromkeys(("mamba", "conv"), "linear_attention"),
    "swish": "silu",
    "attention": "full_attention",
}
INFINITIES = ({"__float__": "Infinity"}, 1e308)  # JSON has none of its own.
NEGLIGIBLE_EPSILON = 1e-5
CELL_PADDING = 256
LINEAR_HEAD_SIZE = 128  # where a config gives none


@dataclass(frozen=True)
class Rule:
    """The values of one key at which the engines agree."""

    only: Sequence[Any] | None = None
    never: Sequence[Any] = ()
    equals: str | None = None  # another of the model's sizes
    patterns: Sequence[Sequence[Sequence[Any]]] = ()  # of a list: how it starts, and what then repeats
    never_all: Sequence[Any] = ()  # of a list: it may not hold this alone
    default: Any = None  # what transformers takes if the key is left out
    must_be_stated: bool = False
    names: Sequence[str] = ()  # others for the key
    within: Sequence[Any] = ()  # a window's key and its default: up to that length the engines agree anyway


@dataclass(frozen=True)
class LostKey:
    key: str
    value: Any
    agrees_up_to: int = 0  # tokens
    is_window: bool = False

    def __str__(self) -> str:
        value = json.dumps(self.value)
        return f"{self.key} {value}" if len(value) < 40 else self.key


def differs(model: Model) -> bool:
    """Whether llama.cpp computes this architecture differently, whatever its config says."""
    return _row(model).get("outcome") == "differs"


def lost_keys(model: Model) -> Iterator[LostKey]:
    for key, described in _row(model).get("keys", {}).items():
        rule = Rule(**described)
        table, name = _place_of(key, model)
        stated = [table[each] for each in (name, *rule.names) if each in table]
        # A model that only shares its class with the row's has defaults of its own.
        if not stated and (name in YARN_KEYS or model.text_type not in _rows()):
            continue
        value = stated[0] if stated else rule.default
        if _is_kept(name, value, rule, model):
            continue
        if not rule.within:
            yield LostKey(name if key.startswith("rope_parameters") else key, value)
        elif window := _shortest_window(key, rule, model):
            yield LostKey(rule.within[0], table.get(*rule.within), window, is_window=True)
    yield from _lost_of_long_rope(model)


def _lost_of_long_rope(model: Model) -> Iterator[LostKey]:
    rope = rope_table(model)
    length = original_context(model)
    if rope.get("rope_type") != "longrope" or not length:
        return
    # The converter takes the scale of attention from the two lengths alone.
    stretch = max(1, model.shape.context / length)
    usual = {"attention_factor": math.sqrt(1 + math.log(stretch, max(2, length))), "factor": stretch}
    key = "attention_factor" if "attention_factor" in rope else "factor"
    if isinstance(rope.get(key), int | float) and not math.isclose(rope[key], usual[key], rel_tol=1e-3):
        yield LostKey(key, rope[key])
    # transformers chooses the factors by the length of the text, and llama.cpp by that of its cache.
    if rope.get("short_factor") != rope.get("long_factor") and length < model.shape.context:
        yield LostKey("rope_type", "longrope", length // CELL_PADDING * CELL_PADDING)


@cache
def _rows() -> dict[str, dict[str, Any]]:
    return dict(json.loads(TABLE.read_bytes()))


def _row(model: Model) -> Mapping[str, Any]:
    """A row named TYPE@KEY=VALUE is for the models that llama.cpp tells from the others of their type."""
    rows = _rows()
    model_type = model.text_type
    if model_type not in rows:  # The converter goes by the class.
        classes = (*(model.text_config.get("architectures") or ()), model.architecture)
        named = (name for name, row in rows.items() if row["class"] == classes[0])
        model_type = next(named, "") if not model.vision or len(classes) > 1 else ""
    stated = {"num_hidden_layers": model.shape.layers, **model.text_config}
    variants = (
        f"{model_type}@{key}={value}" for key, value in stated.items() if isinstance(value, int | str)
    )
    return rows.get(next((name for name in variants if name in rows), model_type), {})


def _place_of(key: str, model: Model) -> tuple[Mapping[str, Any], str]:
    """The table of the config that holds a dotted key, and the key's name there."""
    *path, name = key.split(".")
    if not path:
        outer = {each: model.config[each] for each in ("tie_word_embeddings",) if each in model.config}
        return {**model.text_config, **outer}, name
    if path[0] == "rope_parameters":
        return rope_table(model, *path[1:]), name
    table = model.text_config.get(path[0])
    return (table if isinstance(table, dict) else {}), name


def _is_kept(name: str, value: Any, rule: Rule, model: Model) -> bool:
    if rule.only is not None:
        if value is None and isinstance(rule.default, bool):
            value = name == "is_causal"
        is_negligible = "eps" in name and isinstance(value, float) and value <= NEGLIGIBLE_EPSILON
        return is_negligible or _plain(value) in map(_plain, rule.only)
    if value is None:
        return not rule.must_be_stated and None not in rule.never
    if rule.equals:
        return bool(value == _sizes(model)[rule.equals])
    if not isinstance(value, list):
        return not rule.patterns and value not in rule.never
    kinds = [_plain(kind) for kind in value[: model.shape.layers]]
    if rule.patterns:
        return any(_follows(kinds, start, cycle) for start, cycle in rule.patterns)
    return not any(kinds == [_plain(kind)] * len(kinds) for kind in rule.never_all)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if value in INFINITIES:
        return math.inf
    return SYNONYMS.get(value, value) if isinstance(value, str) else value


def _follows(kinds: list[Any], start: Sequence[Any], cycle: Sequence[Any]) -> bool:
    expected = [*start, *list(cycle) * len(kinds)]
    return kinds == [_plain(kind) for kind in expected[: len(kinds)]]


def _sizes(model: Model) -> dict[str, int]:
    shape = model.shape
    return {
        "head_size": shape.head_size,
        "heads": shape.heads,
        "layers": shape.layers,
        "hidden/heads": shape.hidden // max(1, shape.heads),
        "4*hidden": 4 * shape.hidden,
        "linear_key_head_dim": model.text_config.get("linear_key_head_dim", LINEAR_HEAD_SIZE),
        "linear_value_head_dim": model.text_config.get("linear_value_head_dim", LINEAR_HEAD_SIZE),
        "layers past 20": max(0, shape.layers - 20),
    }


def _shortest_window(key: str, rule: Rule, model: Model) -> int:
    """The model's window, or the one that llama.cpp takes in its place. 0 if no text is longer."""
    window_key, default = rule.within
    lengths = [model.text_config.get(window_key, default)]
    if key == window_key:
        lengths += rule.only or ()
    shortest = min((length for length in lengths if type(length) is int and length > 0), default=0)
    return shortest if shortest < model.shape.context else 0
