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


def widen_single_tokens(model: Any) -> None:
    """Patch torch's kernel to use float32 for single tokens. A whole prompt would need too much memory."""
    if attention_dtype(model.device, model.dtype) != model.dtype:
        torch.nn.functional.scaled_dot_product_attention = _widened_if_single


def _widened_if_single(query: Any, key: Any, value: Any, *more: Any, **options: Any) -> Any:
    is_single = query.dtype == torch.float16 and query.dim() == 4 and query.shape[0] == query.shape[2] == 1
    if not is_single or more or options.get("attn_mask") is not None or options.get("is_causal"):
        return scaled_dot_product_attention(query, key, value, *more, **options)
    rows = query.float().reshape(1, key.shape[1], -1, query.shape[-1])
    return attention(rows, key, value, None, options.get("scale")).reshape(*query.shape[:3], -1).half()
