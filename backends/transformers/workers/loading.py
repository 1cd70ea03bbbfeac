"""Loads a model onto its devices, and refuses one that the checkpoint does not fill."""

import argparse
import importlib.util
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from .device_map import even_device_map
from .linear import speed_up_on_cpu

# They give their decoder the same text, and sentence-transformers pools what comes out of that.
POOL_THE_DECODER = ("bart", "mbart", "plbart", "mvp", "led", "bigbird_pegasus")


def load_model(options: argparse.Namespace) -> Any:
    if options.device == "npu":
        importlib.import_module("torch_npu")
    dtype = getattr(torch, options.dtype)
    config = json.loads((options.model / "config.json").read_bytes())
    model_class = _model_class(options, config)
    _limit_allocator(options)
    model, report = model_class.from_pretrained(
        options.model,
        dtype=dtype,
        trust_remote_code=options.model_code,
        use_safetensors=True,
        output_loading_info=True,
        **_placement(options, model_class),
        **_quantization(options.quantize, dtype),
    )
    _require_whole(model, report, unused=("pooler.",) if options.task == "embed" else ())
    if options.devices == 1 and model.device.type != options.device:
        model.to(options.device)
    if options.task == "embed" and hasattr(model, "decoder") and config["model_type"] not in POOL_THE_DECODER:
        model = model.get_encoder()
    if options.model_code and options.task == "generate":
        # Code such as InternVL's wraps a language model in a forward that demands an image.
        model = getattr(model, "language_model", model)
    if options.device == "cpu":
        speed_up_on_cpu(model, dtype)
    return model.eval()


def load_processor(folder: Path, model_type: str) -> Any:
    """What turns a chat with images into the model's inputs."""
    processor_class = transformers.AutoProcessor
    pixtral = "transformers.models.pixtral"
    if model_type == "mistral3" and not importlib.util.find_spec("torchvision"):
        # Its processor asks for torchvision only to import a function that the Pillow variant has too.
        with suppress(ModuleNotFoundError):  # transformers 4 has no such variant, and needs none.
            with_pillow = importlib.import_module(f"{pixtral}.image_processing_pil_pixtral")
            sys.modules[f"{pixtral}.image_processing_pixtral"] = with_pillow
            processor_class = importlib.import_module(f"{pixtral}.processing_pixtral").PixtralProcessor
    return processor_class.from_pretrained(folder, trust_remote_code=False)


def _model_class(options: argparse.Namespace, config: dict[str, Any]) -> Any:
    if options.task == "rerank":
        return transformers.AutoModelForSequenceClassification
    if options.task == "embed":
        return _encoder_class(config) or transformers.AutoModel
    if config.get("is_encoder_decoder"):
        return transformers.AutoModelForSeq2SeqLM
    if options.images:
        return transformers.AutoModelForImageTextToText
    if options.model_code and "AutoModelForCausalLM" not in config.get("auto_map", {}):
        return transformers.AutoModel
    return transformers.AutoModelForCausalLM


def _encoder_class(config: dict[str, Any]) -> Any:
    """The family's encoder-only class, such as T5EncoderModel: embedders are saved without a decoder."""
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    family = transformers.CONFIG_MAPPING[config["model_type"]].__name__.removesuffix("Config")
    return getattr(transformers, f"{family}EncoderModel", None)


def _limit_allocator(options: argparse.Namespace) -> None:
    """Make torch free its spare blocks at the limit. Otherwise it keeps them until the card is full."""
    if options.most_allocated and options.device == "cuda":
        for index in range(options.devices):
            total = torch.cuda.get_device_properties(index).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, options.most_allocated / total), index)


def _placement(options: argparse.Namespace, model_class: Any) -> dict[str, Any]:
    if options.devices == 1:
        # A device map needs accelerate, which the user's own environment may lack.
        return {"device_map": {"": options.device}} if importlib.util.find_spec("accelerate") else {}
    if options.even_split:
        with torch.device("meta"):
            empty = model_class.from_config(transformers.AutoConfig.from_pretrained(options.model))
        return {"device_map": even_device_map(empty, options.devices)}
    # With only the cards listed, nothing is quietly moved to the CPU or the disk.
    free = {index: getattr(torch, options.device).mem_get_info(index)[0] for index in range(options.devices)}
    return {"device_map": "balanced", "max_memory": free}


def _quantization(quantize: str | None, dtype: Any) -> dict[str, Any]:
    if quantize is None:
        return {}
    four_bit = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    settings = four_bit if quantize == "4bit" else {"load_in_8bit": True}
    return {"quantization_config": transformers.BitsAndBytesConfig(**settings)}


def _require_whole(model: Any, report: dict[str, Any], unused: tuple[str, ...]) -> None:
    """Raise if tensors are missing or misshapen. transformers would warn, and use random values."""
    computed = {name for name, _ in model.named_buffers() if name.endswith(("inv_freq", "position_ids"))}
    missing = sorted(key for key in set(report["missing_keys"]) - computed if not key.startswith(unused))
    if missing:
        message = f"The checkpoint lacks {len(missing)} tensors that the model needs, such as {missing[0]}"
        raise RuntimeError(message)
    if wrong := sorted(map(str, report["mismatched_keys"])):
        raise RuntimeError(f"The checkpoint has {len(wrong)} tensors of the wrong shape, such as {wrong[0]}")
