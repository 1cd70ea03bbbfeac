"""Faster float16 attention on a CPU.

Without instructions for float16, torch's kernel is about five times as slow as in float32. So the
keys and values are widened a few heads at a time, and the cache stays at 16 bits.
"""

from functools import cache
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .linear import multiplies_natively
from .sizes import WIDENED_VALUES


@cache
def attention_dtype(device: Any, dtype: Any) -> Any:
    is_slow = device.type == "cpu" and dtype == torch.float16 and not multiplies_natively(dtype)
    return torch.float32 if is_slow else dtype


def attention(rows: Any, keys: Any, values: Any, mask: Any, scale: float | None, head_axis: int = 1) -> Any:
    """Attention in the dtype of `rows`. All heads share the mask."""
    if rows.dtype != keys.dtype:
        heads = max(1, WIDENED_VALUES * keys.shape[head_axis] // (keys.numel() + values.numel()))
        if heads < keys.shape[head_axis]:
            blocks = zip(*(whole.split(heads, head_axis) for whole in (rows, keys, values)), strict=True)
            return torch.cat([attention(q, k, v, mask, scale, head_axis) for q, k, v in blocks], head_axis)
        keys, values = keys.float(), values.float()
    return scaled_dot_product_attention(rows, keys, values, mask, scale=scale)


def widen_unmasked(model: Any) -> None:
    """Patch torch's kernel to use float32 where it needs no mask: for single tokens, and for images."""
    if attention_dtype(model.device, model.dtype) != model.dtype:
        torch.nn.functional.scaled_dot_product_attention = _widened_if_unmasked


def _widened_if_unmasked(query: Any, key: Any, value: Any, *more: Any, **options: Any) -> Any:
    has_mask = more or options.get("attn_mask") is not None or options.get("is_causal")
    if has_mask or query.dtype != torch.float16 or query.dim() != 4:
        return scaled_dot_product_attention(query, key, value, *more, **options)
    if len(query) > 1:  # the tiles of an image
        tiles = zip(query.split(1), key.split(1), value.split(1), strict=True)
        return torch.cat([_widened_if_unmasked(*tile, **options) for tile in tiles])
    rows = query.float().reshape(1, key.shape[1], -1, query.shape[-1])
    return attention(rows, key, value, None, options.get("scale")).reshape(*query.shape[:3], -1).half()
