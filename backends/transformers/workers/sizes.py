"""Limits that the worker keeps to, and that the memory estimate relies on."""

STEP_TOKENS = 256  # the most tokens in one forward pass, unless --step-tokens says otherwise
KEPT_IMAGE_BYTES = 128 * 1024**2  # of encoded images, for later requests
WIDENED_VALUES = 2 * 1024**2  # the most keys and values in float32 at once, unless one head has more
