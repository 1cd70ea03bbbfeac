"""Sizes that the workers keep to, and that the plan's memory estimate relies on."""

WORKER_STEP_TOKENS = 256  # the most tokens in one forward pass of a batch
