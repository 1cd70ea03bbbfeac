"""Sizes that the workers keep to, and that the plan's memory estimate relies on."""

WORKER_STEP_TOKENS = 256  # the most tokens in one forward pass of a batch
WORKER_WIDENED_VALUES = 2 * 1024**2  # the most keys and values in float32 at once, unless one head has more
