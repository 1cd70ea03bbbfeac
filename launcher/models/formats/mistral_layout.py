"""Mistral's own layout of a model: params.json, and weights in consolidated*.safetensors."""

import re
from collections.abc import Mapping
from typing import Any

from launcher.errors import StokerError
from launcher.models import file_selection
from launcher.models.model_files import ModelFiles

PARAMS = "params.json"
INDEX = "consolidated.safetensors.index.json"
WEIGHTS = re.compile(r"consolidated[^/]*\.safetensors")
CONTEXT_WHEN_UNSTATED = 128_000  # as Mistral's and vLLM's loaders assume
# The keys of params.json, and what config.json calls them.
KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "activation": "hidden_act",
    "tied_embeddings": "tie_word_embeddings",
}
EXPERT_KEYS = {"num_experts": "num_local_experts", "expert_hidden_dim": "moe_intermediate_size"}
# A model with no other keys is transformers' MistralForCausalLM, under other names.
PLAIN_KEYS = {*KEYS, "head_dim", "vocab_size", "rope_theta", "max_position_embeddings", "max_seq_len"}
PLAIN_KEYS |= {"sliding_window", "model_type", "dtype"}


def without_own_weights(source: ModelFiles) -> ModelFiles:
    """The other files of a repository, which often holds the same weights in both layouts."""
    return source.without(_weight_names(source)) if source.find(PARAMS) else source


def is_only_layout(source: ModelFiles) -> bool:
    """Whether the model is in Mistral's layout, and not in transformers' too, which every engine reads."""
    if not (source.find(PARAMS) and _weight_names(source)):
        return False
    return not file_selection.has_other_weights(without_own_weights(source))


def weight_files(source: ModelFiles) -> dict[str, str]:
    first = min(_weight_names(source))
    if file_selection.SHARD.fullmatch(first):
        return file_selection.require(source, file_selection.all_shards(source, first))
    return {name: name for name in _weight_names(source)}


def has_plain_equivalent(source: ModelFiles) -> bool:
    """Whether renaming and reordering its tensors gives the same model in transformers' layout."""
    params = source.read_json(PARAMS)
    stated = {key for key, value in params.items() if value and not key.startswith("_")}
    has_one_window = not isinstance(params.get("sliding_window"), list)
    return stated <= PLAIN_KEYS and has_one_window and params.get("model_type") != "mamba"


def read_config(source: ModelFiles) -> dict[str, Any]:
    """params.json in the terms of config.json. The architecture is the one that vLLM derives from it."""
    params = source.read_json(PARAMS)
    if not (params.get("dim") and params.get("n_layers")):
        raise source.damaged(f"{PARAMS} does not give dim and n_layers", "config-invalid")
    encoders = params.get("multimodal") or {}
    if encoders.get("whisper_model_args"):
        message = f"{source.name} is a model of speech, and has only Mistral's own layout."
        raise StokerError("architecture-unsupported", message, "Choose a model that reads text or images.")
    config = _text_config(params)
    vision = params.get("vision_encoder") or encoders.get("vision_encoder_args")
    if vision:
        config = {
            "model_type": "pixtral",
            "architectures": ["PixtralForConditionalGeneration"],
            "text_config": config,
            "vision_config": vision,
        }
    if quantization := params.get("quantization_config") or _quantization(params.get("quantization")):
        config["quantization_config"] = quantization
    return config


def _weight_names(source: ModelFiles) -> list[str]:
    return sorted(filter(WEIGHTS.fullmatch, source.sizes))


def _text_config(params: Mapping[str, Any]) -> dict[str, Any]:
    elsewhere = ("moe", "multimodal", "vision_encoder", "quantization", "quantization_config")
    config = {
        "max_position_embeddings": params.get("max_seq_len") or CONTEXT_WHEN_UNSTATED,
        "sliding_window": None,
        "tie_word_embeddings": False,
    }
    for key, value in params.items():
        if value is not None and key not in elsewhere:
            config[KEYS.get(key, key)] = value
    config |= {EXPERT_KEYS.get(key, key): value for key, value in (params.get("moe") or {}).items()}
    windows = config["sliding_window"]
    if windows and isinstance(windows, list):  # The pattern repeats, and None is full attention.
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        config["layer_types"] = kinds * (params["n_layers"] // len(kinds))
        config["sliding_window"] = max(filter(None, windows), default=None)
    model_type, architecture = _architecture(params)
    return config | {"model_type": model_type, "architectures": [architecture]}


def _architecture(params: Mapping[str, Any]) -> tuple[str, str]:
    experts = params.get("moe") or {}
    if params.get("model_type") == "mamba":
        return "mamba2", "Mamba2ForCausalLM"
    if params.get("dsa"):
        return "mistral_large_4", "MistralLarge4ForCausalLM"
    if params.get("qk_nope_head_dim") or experts.get("num_shared_experts"):
        return "deepseek_v3", "MistralLarge3ForCausalLM"
    if experts:
        return "mixtral", "MixtralForCausalLM"
    return "mistral", "MistralForCausalLM"


def _quantization(stated: Mapping[str, Any] | None) -> dict[str, Any]:
    if not stated:
        return {}
    if stated.get("qformat_weight") != "fp8_e4m3":
        method = str(stated.get("quant_method") or stated.get("qformat_weight"))
        return {**stated, "quant_method": method.lower().replace("compressed_", "compressed-")}
    is_dynamic = stated.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    options: dict[str, Any] = {"quant_method": "fp8"}
    options["activation_scheme"] = "dynamic" if is_dynamic else "static"
    if stated.get("qscheme_weight") == "BLOCK":
        options["weight_block_size"] = [stated.get("block_size_out"), stated.get("block_size_in")]
    return options
