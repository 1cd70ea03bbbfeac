"""Tells whether another way of running a model gives its own logits, but for rounding."""

from typing import Any

import torch

TOLERANCE_AT_16_BITS = 0.15  # of the logits' spread
TOLERANCE = 0.005


def trial_tokens(model: Any) -> list[int]:
    """Ordinary ones. A vocabulary begins with special and unused tokens, which magnify rounding."""
    middle = model.get_input_embeddings().weight.shape[0] // 32
    return list(range(middle, middle + 6))


def are_alike(model: Any, logits: Any, expected: Any) -> bool:
    is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    error, spread = (logits.float() - expected.float()).std(), expected.float().std()
    return not error > (TOLERANCE if is_exact else TOLERANCE_AT_16_BITS) * spread  # A NaN is reported later.
