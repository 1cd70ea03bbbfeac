"""Reads a model from the files that transformers saves."""

import re
from collections.abc import Mapping
from typing import Any

from launcher.errors import StokerError
from launcher.models import selection
from launcher.models.checkpoint import read_weights
from launcher.models.families import OVERFLOW_IN_FLOAT16, Family, family
from launcher.models.model import Model
from launcher.models.reference import FORMS
from launcher.models.shape import read_shape, text_config
from launcher.models.source import Source
from launcher.settings import Settings

BASE_MODEL = re.compile(r"^base_model:[\s'\"[-]*([\w.-]+/[\w.-]+)", re.M)
GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
NOT_GENERATING = ("Classification", "ForMaskedLM", "ForQuestionAnswering", "RewardModel")
ENCODERS_WITH_A_DECODER_CLASS = ("bert", "roberta", "xlm-roberta", "electra", "camembert")


def read_pretrained(source: Source, settings: Settings) -> Model:
    config = _read_config(source)
    model_type = str(config.get("model_type") or "")
    known = family(model_type)
    architecture = _architecture(config, known)
    _require_generation(source, config, architecture, known)
    text = text_config(config)
    shape = read_shape(text)
    format, weight_files = selection.weight_files(source)
    weights = read_weights(source, format, weight_files, config)
    if not selection.has_tokenizer(source):
        fix = "Copy tokenizer.json and tokenizer_config.json from the model that this one was made from."
        raise StokerError("tokenizer-broken", f"{source.name} has no tokenizer.", fix)

    if (defaults := source.find("generation_config.json")) and source.is_on_disk(defaults):
        source.read_json(defaults)  # Only to catch damage before an engine does.
    tokenizer = source.read_json("tokenizer_config.json", cause="tokenizer-broken")
    templates = _chat_templates(source, tokenizer)
    brings_model = any(key.startswith("AutoModel") for key in config.get("auto_map") or {})
    classes = {known.text, known.vision} - {None}
    native = architecture in classes or (bool(classes) and not brings_model)
    needs_tokenizer_code = bool(tokenizer.get("auto_map")) and not source.find("tokenizer.json")
    return Model(
        source.origin({**selection.supporting_files(source, weight_files), **weight_files}),
        config,
        text,
        model_type,
        architecture,
        shape,
        weights,
        native=native,
        needs_code=(brings_model and not native) or needs_tokenizer_code,
        vision=architecture == known.vision or (not native and "vision_config" in config),
        chat_template="\n".join(templates.values()) or None,
        default_template=templates.get("default"),
        chat_stops=tuple(map(str, tokenizer.get("chat_stop") or ())),
        overflows_float16=bool({model_type, str(text.get("model_type"))} & OVERFLOW_IN_FLOAT16),
        base_model=_base_model(source) if weights.quantization and weights.quantization.unreadable else None,
    )


def _read_config(source: Source) -> dict[str, Any]:
    if source.find("config.json"):
        return source.read_json("config.json")
    if adapter := source.read_json("adapter_config.json"):
        base = adapter.get("base_model_name_or_path") or "its base model"
        fix = f"Merge it into {base} (PEFT's merge_and_unload), and serve the result."
        raise StokerError("weights-missing", f"{source.name} is a LoRA adapter, not a whole model.", fix)
    if source.find("model_index.json"):
        message = f"{source.name} is a diffusion pipeline, which does not generate text."
        raise StokerError("architecture-unsupported", message, "Choose a chat or text-generation model.")
    inner = sorted(source.folder.glob("*/config.json")) + sorted(
        source.folder.glob("snapshots/*/config.json")
    )
    fix = f"Did you mean {inner[0].parent}?" if inner else FORMS
    raise StokerError("model-not-found", f"{source.name} has no config.json, so it is not a model.", fix)


def _architecture(config: Mapping[str, Any], known: Family) -> str:
    named = config.get("architectures")
    first = named[0] if isinstance(named, list) and named else named
    return str(first or known.vision or known.text or config.get("model_type") or "unknown")


def _require_generation(source: Source, config: Mapping[str, Any], architecture: str, known: Family) -> None:
    brings_generator = "AutoModelForCausalLM" in (config.get("auto_map") or {})
    generates = (
        architecture in (known.text, known.vision) or architecture.endswith(GENERATING) or brings_generator
    )
    is_encoder = config.get("model_type") in ENCODERS_WITH_A_DECODER_CLASS and not config.get("is_decoder")
    if config.get("is_encoder_decoder"):
        why = "an encoder-decoder model, which these engines do not serve"
    elif not generates or is_encoder or architecture.endswith(NOT_GENERATING):
        why = "which does not generate text"
    else:
        return
    fix = "Choose a chat or text-generation model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
    raise StokerError("architecture-unsupported", f"{source.name} is a {architecture}, {why}.", fix)


def _base_model(source: Source) -> str | None:
    card = source.read_text(name) if (name := source.find("README.md")) else ""
    return found[1] if (found := BASE_MODEL.search(card)) else None


def _chat_templates(source: Source, tokenizer: Mapping[str, Any]) -> dict[str, str]:
    if file := source.find("chat_template.jinja"):
        return {"default": source.read_text(file)}
    template = tokenizer.get("chat_template") or source.read_json("chat_template.json").get("chat_template")
    if isinstance(template, list):
        return {str(named.get("name")): str(named.get("template")) for named in template}
    if isinstance(template, dict):
        return {name: str(text) for name, text in template.items()}
    return {"default": str(template)} if template else {}
