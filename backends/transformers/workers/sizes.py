"""Limits that the worker keeps to, and that the memory estimate relies on."""

STEP_TOKENS = 256  # the most tokens in one forward pass of a batch
WIDENED_VALUES = 2 * 1024**2  # the most keys and values in float32 at once, unless one head has more
