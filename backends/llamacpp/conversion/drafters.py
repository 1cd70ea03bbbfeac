"""Which EAGLE-3 and DFlash checkpoints upstream's converter reads, and the configs that it wants for them."""

from typing import Any

from launcher.backend import Job, Model, StokerError

# By the method, the types of layer that the engine's drafters have.
LAYER_TYPES = {"eagle3": ("llama",), "dflash": ("qwen3",)}
UNREAD_KEYS = ("fc_norm", "norm_output")  # of EAGLE-3.1
LOOSE_DFLASH_KEYS = (
    "mask_token_id",
    "conv_kernel_size",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
)


def require_convertible(job: Job) -> None:
    if what := _unreadable_part(job.model):
        message = f"llamacpp does not support {job.model.drafts_by} checkpoints with {what}."
        raise StokerError(
            "draft-unsupported", message, "Give a GGUF file of the drafter, or use --backend vllm."
        )


def _unreadable_part(drafter: Model) -> str | None:
    settings = {**drafter.config, **(drafter.config.get("eagle_config") or {})}
    is_eagle = drafter.drafts_by == "eagle3"
    # The speculators library gives DFlash Qwen3's layers, whatever type its config names.
    has_known_layers = not is_eagle and "transformer_layer_config" in settings
    if not has_known_layers and drafter.model_type not in LAYER_TYPES[str(drafter.drafts_by)]:
        return f"{drafter.model_type} layers"
    if is_eagle and drafter.shape.layers > 1:
        return "several layers"
    if is_eagle and settings.get("use_aux_hidden_state") is False:
        return "only the last hidden state"
    if drafter.weights.quantization:
        return "quantised weights"
    if "mask_embedding.pt" in drafter.origin.files:
        return "a mask embedding of their own"
    return next((key for key in UNREAD_KEYS if settings.get(key)), None)


def plain_config(drafter: Model) -> dict[str, Any]:
    """The drafter's config in the one layout that the converter reads for its method."""
    config = {**drafter.config, **drafter.text_config}
    is_nested = config.pop("transformer_layer_config", None) is not None
    config.pop("auto_map", None)
    config["draft_vocab_size"] = config.get("draft_vocab_size") or drafter.shape.vocabulary
    read_layers = drafter.drafter_facts.read_layers
    if drafter.drafts_by == "eagle3":
        settings = {"norm_before_residual": is_nested, **(config.get("eagle_config") or {}), **config}
        settings["eagle_aux_hidden_state_layer_ids"] = read_layers
        return settings | {"architectures": ["LlamaForCausalLMEagle3"]}
    loose = {key: config[key] for key in LOOSE_DFLASH_KEYS if config.get(key) is not None}
    dflash = {**loose, **(config.get("dflash_config") or {})}
    dflash["target_layer_ids"] = [layer - 1 for layer in read_layers]
    # Only the class for DSpark, which is DFlash with a further head, reads a smaller vocabulary.
    has_own_vocabulary = config["draft_vocab_size"] < drafter.shape.vocabulary
    name = "DSparkDraftModel" if has_own_vocabulary else "DFlashDraftModel"
    own = {
        "architectures": [name],
        "model_type": "qwen3",
        "dflash_config": dflash,
        "sample_from_anchor": False,
    }
    return config | own


def target_config(model: Model) -> dict[str, Any]:
    """All that the converter reads of the drafted model, which may itself be a GGUF file."""
    rope = model.text_config.get("rope_parameters") or model.text_config.get("rope_scaling") or {}
    has_sections = "mrope_section" in rope or model.config.get("has_rope_sections")
    return {
        # It scales the shared embedding for a Gemma, and treats all others alike.
        "architectures": ["GemmaForCausalLM" if model.text_type.startswith("gemma") else "LlamaForCausalLM"],
        "num_hidden_layers": model.shape.layers,
        "hidden_size": model.shape.hidden,
        "vocab_size": model.shape.vocabulary,
        "rope_parameters": {"mrope_section": []} if has_sections or "qwen3_5" in model.text_type else {},
    }
