"""Reads a model from the files that transformers saves."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.config import FORMS, Task
from launcher.errors import StokerError
from launcher.models import file_selection
from launcher.models.config_values import ConfigValues
from launcher.models.families import OVERFLOW_IN_FLOAT16, Family, family
from launcher.models.formats import mistral_layout, mistral_tokenizer
from launcher.models.formats.weight_counts import read_weights
from launcher.models.model import Model, Shape, Weights
from launcher.models.model_files import ModelFiles
from launcher.models.pooling import TokenScoring
from launcher.models.sentence_modules import SentenceModules
from launcher.models.shape import read_shape, text_config
from launcher.models.task_choice import choose_task, count_labels, is_decoder
from launcher.models.token_rerankers import PLAIN_OUTPUT, as_pooling, find_scoring
from launcher.models.vocabulary import read_tokenizer_config, special_tokens

BASE_MODEL = re.compile(r"^base_model:[\s'\"[-]*([\w.-]+/[\w.-]+)", re.M)
UNLIMITED = 10**9  # A tokenizer without a limit is saved with a huge one.


def read_pretrained(source: ModelFiles, asked_task: Task | None) -> Model:
    modules = SentenceModules(source)
    if asked_task != "generate":
        modules.require_transformer_first()
    is_mistrals = mistral_layout.is_only_layout(source)
    config = mistral_layout.read_config(source) if is_mistrals else _read_config(source)
    model_type = str(config.get("model_type") or "")
    known = family(model_type)
    architecture = _architecture(config, known)
    scoring = _token_scoring(source, config, architecture, modules, asked_task)
    if scoring:  # Engines load it as the language model that it is, whatever head it was saved with.
        architecture = known.text or architecture
    task = "rerank" if scoring else choose_task(source.name, config, architecture, known, modules, asked_task)
    text = text_config(config)
    shape = read_shape(text)
    weights, files = _read_weights(source, config, is_mistrals)
    mistrals_tokenizer = mistral_tokenizer.find_file(source)
    if not file_selection.has_tokenizer(source) and not mistrals_tokenizer:
        fix = "Copy tokenizer.json and tokenizer_config.json from the model that this one was made from."
        raise StokerError("tokenizer-broken", f"{source.name} has no tokenizer.", fix)

    if (defaults := source.find("generation_config.json")) and source.is_on_disk(defaults):
        source.read_json(defaults)  # Only to catch damage before an engine does.
    tokenizer = read_tokenizer_config(source)
    pooling = None
    if task != "generate":
        decodes = is_decoder(config, architecture, known)
        mode = "lasttoken" if decodes and architecture.endswith("ForCausalLM") else "mean"
        pooling = modules.embedder(shape.hidden, mode) if task == "embed" else modules.reranker(config)
        if scoring:
            pooling = as_pooling(scoring, shape.hidden, pooling.activation)
        shape = replace(shape, context=_longest_input(shape, text, tokenizer, modules))
        if not decodes:
            shape = replace(shape, kv_bytes_per_token=0, expanded_kv_bytes_per_token=0, caches=())
    templates = {} if pooling else _chat_templates(source, tokenizer)
    brings_model = any(key.startswith("AutoModel") for key in config.get("auto_map") or {})
    classes = _native_classes(config, known, task) - {None}
    native = architecture in classes or (bool(classes) and not brings_model)
    has_vision = architecture == known.vision or (not native and "vision_config" in config)
    needs_tokenizer_code = bool(tokenizer.get("auto_map")) and not source.find("tokenizer.json")
    is_unreadable = weights.quantization and weights.quantization.unreadable
    has_usual_tokenizer = source.find("tokenizer.json") or (tokenizer and source.find("tokenizer.model"))
    if mistrals_tokenizer and (is_mistrals or not has_usual_tokenizer):
        files[mistrals_tokenizer] = mistrals_tokenizer
    return Model(
        source.origin(files | modules.files),
        config,
        text,
        model_type,
        architecture,
        shape,
        weights,
        native=native,
        needs_code=(brings_model and not native) or needs_tokenizer_code,
        vision=has_vision and not pooling and not config.get("is_encoder_decoder"),
        chat_template="\n".join(templates.values()) or None,
        default_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        chat_stops=tuple(map(str, tokenizer.get("chat_stop") or ())),
        overflows_float16=bool({model_type, str(text.get("model_type"))} & OVERFLOW_IN_FLOAT16),
        base_model=base_model_in_card(source) if is_unreadable else None,
        task=task,
        pooling=pooling,
        mistral_tokenizer=None if has_usual_tokenizer else mistrals_tokenizer,
    )


def _read_weights(
    source: ModelFiles, config: Mapping[str, Any], is_mistrals: bool
) -> tuple[Weights, dict[str, str]]:
    """The weights in one layout, and all the files that go with them."""
    if not is_mistrals:
        format, names = file_selection.weight_files(mistral_layout.without_own_weights(source))
        weights = read_weights(source, format, names, config)
        return weights, file_selection.supporting_files(source, names) | names
    names = mistral_layout.weight_files(source)
    weights = read_weights(source, "safetensors", names, config)
    is_plain = mistral_layout.has_plain_equivalent(source) and not weights.quantization
    files = file_selection.supporting_files(source, {}) | names
    if source.find(mistral_layout.INDEX):
        files[mistral_layout.INDEX] = mistral_layout.INDEX
    return replace(weights, format="mistral", has_plain_equivalent=is_plain), files


def _token_scoring(
    source: ModelFiles,
    config: Mapping[str, Any],
    architecture: str,
    modules: SentenceModules,
    asked: Task | None,
) -> TokenScoring | None:
    """How the model reranks, if it is a language model that is asked about each pair in a prompt."""
    model_type = str(config.get("model_type"))
    has_own_head = count_labels(config, architecture) == 1
    if asked not in (None, "rerank") or not (has_own_head or architecture.endswith("ForCausalLM")):
        return None
    if modules.task == "rerank" and modules.has_prompt:
        if model_type not in PLAIN_OUTPUT:
            message = (
                f"{source.name} is a {model_type} model that reranks by a prompt, which is not supported."
            )
            raise StokerError(
                "architecture-unsupported", message, f"Choose one of: {', '.join(PLAIN_OUTPUT)}."
            )
        tokenizer = read_tokenizer_config(source)
        template = _chat_templates(source, tokenizer).get("default", "")
        return modules.token_scoring(template, special_tokens(tokenizer))
    if modules.task == "embed" and not asked:
        return None
    scoring = find_scoring(f"{source.name} {config.get('_name_or_path')}", model_type, asked)
    if not (scoring and has_own_head):
        return scoring
    # A classifier that was not made from a known reranker reads a plain pair.
    return None if scoring.is_assumed else replace(scoring, yes=0, no=None, has_own_head=True)


def _read_config(source: ModelFiles) -> dict[str, Any]:
    if source.find("config.json"):
        return source.read_json("config.json")
    if source.find(mistral_layout.PARAMS):
        message = f"{source.name} has {mistral_layout.PARAMS}, and no consolidated*.safetensors."
        fix = (
            "Download those too. Meta's consolidated.*.pth files are not read: use the copy for transformers."
        )
        raise StokerError("weights-missing", message, fix)
    if source.find("model_index.json"):
        message = f"{source.name} is a diffusion pipeline, which does not generate text."
        raise StokerError("architecture-unsupported", message, "Choose a chat or text-generation model.")
    inner = sorted(source.folder.glob("*/config.json"))
    inner += sorted(source.folder.glob("snapshots/*/config.json"))
    fix = f"Did you mean {inner[0].parent}?" if inner else FORMS
    raise StokerError("model-not-found", f"{source.name} has no config.json, so it is not a model.", fix)


def _architecture(config: Mapping[str, Any], known: Family) -> str:
    named = config.get("architectures")
    first = named[0] if isinstance(named, list) and named else named
    default = known.vision or _default_class(config, known)
    return str(first or default or config.get("model_type") or "unknown")


def _default_class(config: Mapping[str, Any], known: Family) -> str | None:
    if config.get("is_encoder_decoder"):
        return known.seq2seq
    return known.text if config.get("is_decoder") else known.masked or known.text


def _native_classes(config: Mapping[str, Any], known: Family, task: Task) -> set[str | None]:
    if task != "generate":
        return {known.text, known.vision, known.masked, known.classifier, known.seq2seq}
    return {known.seq2seq} if config.get("is_encoder_decoder") else {known.text, known.vision}


def _longest_input(
    shape: Shape, text: Mapping[str, Any], tokenizer: Mapping[str, Any], modules: SentenceModules
) -> int:
    """The most tokens in an input. A model is often trained on fewer than it has positions for."""
    stated = modules.longest_input or tokenizer.get("model_max_length")
    if not isinstance(stated, int) or not 0 < stated < UNLIMITED:
        return shape.context
    return min(stated, shape.context) if ConfigValues(text).number("context") else stated


def base_model_in_card(source: ModelFiles) -> str | None:
    card = source.read_text(name) if (name := source.find("README.md")) else ""
    return found[1] if (found := BASE_MODEL.search(card)) else None


def _chat_templates(source: ModelFiles, tokenizer: Mapping[str, Any]) -> dict[str, str]:
    if file := source.find("chat_template.jinja"):
        return {"default": source.read_text(file)}
    template = tokenizer.get("chat_template") or source.read_json("chat_template.json").get("chat_template")
    if isinstance(template, list):
        return {str(named.get("name")): str(named.get("template")) for named in template}
    if isinstance(template, dict):
        return {name: str(text) for name, text in template.items()}
    return {"default": str(template)} if template else {}
