"""Changes to a model's config that make lmdeploy compute what transformers does."""

import json
from typing import Any

from launcher.backend import Model

WITH_OWN_KERNELS = ("DeepseekV4ForCausalLM",)
LANGUAGE_MODEL_KEYS = ("text_config", "llm_config")


def hf_overrides(model: Model, context: int) -> str | None:
    """The value of `--hf-overrides`, or None if the config can stay as it is."""
    changes = _window(model, context) | _rope(model)
    if not changes:
        return None
    for key in LANGUAGE_MODEL_KEYS:
        if isinstance(model.config.get(key), dict):
            return json.dumps({key: changes})
    return json.dumps(changes)


def _window(model: Model, context: int) -> dict[str, Any]:
    """A config's window includes the current token. lmdeploy's kernels read that many tokens before it."""
    window = max((cache.window for cache in model.shape.caches if cache.kind == "sliding"), default=0)
    if not 1 < window < context or model.architecture in WITH_OWN_KERNELS:
        return {}
    return {"sliding_window": window - 1}


def _rope(model: Model) -> dict[str, Any]:
    """lmdeploy expects Gemma 3 to scale its positions, which the sizes up to 1B do not."""
    config = model.text_config
    rope = config.get("rope_scaling") or (config.get("rope_parameters") or {}).get("full_attention") or {}
    if model.text_type != "gemma3_text" or "factor" in rope:
        return {}
    return {"rope_parameters": {"full_attention": {"factor": 1.0}}}
