"""Gives lmdeploy the sliding window that makes it attend to the same tokens as the model.

A config's window includes the current token. lmdeploy's kernels read that many tokens before the current one.
"""

import json

from launcher.backend import Model

WITH_OWN_KERNELS = ("DeepseekV4ForCausalLM",)
LANGUAGE_MODEL_KEYS = ("text_config", "llm_config")


def window_override(model: Model, context: int) -> str | None:
    """The value of `--hf-overrides`, or None if no window ends inside the context."""
    window = max((cache.window for cache in model.shape.caches if cache.kind == "sliding"), default=0)
    if not 1 < window < context or model.architecture in WITH_OWN_KERNELS:
        return None
    override = {"sliding_window": window - 1}
    for key in LANGUAGE_MODEL_KEYS:
        if isinstance(model.config.get(key), dict):
            return json.dumps({key: override})
    return json.dumps(override)
