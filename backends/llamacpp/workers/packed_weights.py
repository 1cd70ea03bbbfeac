"""Lets llama.cpp's converter read quantised checkpoints that only describe themselves differently."""

from typing import Any

# Scales for quantised activations and caches, which llama.cpp has no use for. Older builds refuse them.
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")
ACTIVATION_SCALES = (".input_scale", ".input_zero_point")


def adapt_scales(converter: Any) -> None:
    """Drop the scales that are not the weights', and name the method that reads those that are."""
    tensors = converter.model_tensors
    is_nvfp4 = any(name.endswith((".weight_scale_2", ".weight_global_scale")) for name in tensors)
    unused = CACHE_SCALES if is_nvfp4 else CACHE_SCALES + ACTIVATION_SCALES
    for name in [name for name in tensors if name.endswith(unused)]:
        del tensors[name]
    options = converter.hparams.get("quantization_config") or {}
    has_plain_scales = any(name.endswith(".weight_scale") for name in tensors)
    # Its own `fp8` is only DeepSeek's layout. AutoFP8 has one scale for each tensor, as ModelOpt does.
    if options.get("quant_method") == "fp8" and has_plain_scales and not options.get("weight_block_size"):
        options["quant_method"] = "modelopt"
