"""Edits to config.json, each named by its key path."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from launcher.backend import Change

DTYPE_KEYS = ("torch_dtype", "dtype")
DTYPE_VALUES = {"bfloat16", "float16", "float32", "float64", "bf16", "fp16", "fp32", "half", "float"}
DTYPE_SWITCHES = {"use_bfloat16": "bfloat16", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Edit:
    path: KeyPath
    before: Any
    after: Any  # None removes the key
    why: str

    @property
    def change(self) -> Change:
        return Change(".".join(map(str, self.path)), self.before, self.after, self.why)


def dtype_edits(config: Mapping[str, Any], dtype: str, stored: str) -> Iterator[Edit]:
    why = f"the model runs in {dtype}"
    for path, value in _leaves(config):
        key = path[-1]
        is_quantizer = "quantization_config" in path
        if key == "bnb_4bit_compute_dtype" or (key in DTYPE_KEYS and not is_quantizer):
            if isinstance(value, str) and value.removeprefix("torch.") in DTYPE_VALUES and value != dtype:
                yield Edit(path, value, dtype, why)
        elif key in DTYPE_SWITCHES and isinstance(value, bool) and not is_quantizer:
            wanted = DTYPE_SWITCHES[str(key)] == dtype
            # Many bfloat16 configs carry an unused `use_bfloat16: false`, which is no reason for a copy.
            if value != wanted and (value or dtype != stored):
                yield Edit(path, value, wanted, why)


def flash_attention_edits(config: Mapping[str, Any], replacement: str) -> Iterator[Edit]:
    why = "FlashAttention is not available here"
    for path, value in _leaves(config):
        if path[-1] in ("attn_implementation", "_attn_implementation") and "flash" in str(value):
            yield Edit(path, value, replacement, why)
        elif path[-1] in ("use_flash_attn", "use_flash_attention", "use_flash_attention_2") and value:
            yield Edit(path, value, False, why)


def apply_edits(config: Mapping[str, Any], edits: tuple[Edit, ...]) -> dict[str, Any]:
    edited = deepcopy(dict(config))
    for edit in edits:
        table: Any = edited
        for key in edit.path[:-1]:
            table = table[key]
        if edit.after is None:
            table.pop(edit.path[-1], None)
        else:
            table[edit.path[-1]] = deepcopy(edit.after)
    return edited


def _leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(node, Mapping | list):
        for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(value, (*path, key))
    else:
        yield path, node
