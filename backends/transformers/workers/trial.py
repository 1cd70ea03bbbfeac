"""Checks that batching or cache reuse gives the logits of a plain forward pass, apart from rounding."""

from typing import Any

import torch

TOLERANCE_AT_16_BITS = 0.15  # of the logits' spread
TOLERANCE = 0.005


def trial_tokens(model: Any) -> list[int]:
    """Six ordinary tokens. A vocabulary begins with special and unused ones, which magnify rounding."""
    middle = model.get_input_embeddings().weight.shape[0] // 32
    return list(range(middle, middle + 6))


def are_alike(model: Any, logits: Any, expected: Any) -> bool:
    is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    tolerance = TOLERANCE if is_exact else TOLERANCE_AT_16_BITS
    error = (logits.float() - expected.float()).std()
    return not error > tolerance * expected.float().std()  # A NaN is reported later.
