"""Tells a chat model without a chat template from a base model, and finds its format."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from launcher.models.chat_templates import BY_MODEL_TYPE
from launcher.models.config_values import as_list
from launcher.models.formats import mistral_tokenizer
from launcher.models.formats.gguf_header import read_header
from launcher.models.model import ChatTemplate, Model
from launcher.models.model_files import ModelFiles
from launcher.models.templates.family_formats import FORMATS, FamilyFormat
from launcher.models.templates.mistral import VERSIONS, mistral_template
from launcher.models.templates.rendering import why_not_rendered
from launcher.models.vocabulary import (
    UNKNOWN_LAYOUT,
    added_tokens,
    declared_tokens,
    end_token_ids,
    read_tokenizer_config,
    token_text,
)

CHAT_NAME = re.compile(
    r"(?<![a-z])(instruct|chat|sft|dpo|orpo|rlhf|thinking|hermes|dolphin|orca|tulu|guanaco)(?![a-z])"
    r"|\db-it(?![a-z])|openchat|openhermes|chatglm"
)
BASE_NAME = re.compile(r"(?<![a-z])(base|pt|pretrained)(?![a-z])")
# These families' chat models have no word for that in their names. Their base models have.
CHAT_UNLESS_BASE = re.compile(r"gpt.?oss|qwen3.*|deepseek_v(32|4.*)|kimi_k3")
# Their owners publish a program in place of a template. An older family's markers must not stand in for it.
FORMAT_IS_A_PROGRAM = re.compile(r"deepseek_v(32|4.*)|kimi_k3")
NO_CHAT_FORMAT = ("raw", "plain")  # what a base model's config states
# llama.cpp begins a text with the first token for these tokenizers, unless the header says otherwise.
ADD_FIRST_TOKEN = ("llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")


@dataclass(frozen=True)
class _Clues:
    name: str  # in lower case
    markers: Collection[str]  # the special tokens; empty if the files that are at hand do not list them
    end_tokens: Collection[str]
    adds_first_token: bool = False
    stated_format: str | None = None  # the name by which the model's own code looks up its chat format


def with_chat_format(models: list[Model], source: ModelFiles) -> list[Model]:
    """Give a chat model without a template its format, or mark that it needs one. `models` are its files."""
    model = next((each for each in models if each.is_downloaded), models[0])
    if model.chat_template or model.task != "generate" or model.is_encoder_decoder:
        return models
    if model.model_type in BY_MODEL_TYPE or model.drafts_by:
        return models
    clues = _read_gguf(model, source) if model.weights.format == "gguf" else _read_pretrained(model, source)
    return [_with_format(each, clues, source) for each in models]


def _with_format(model: Model, clues: _Clues, source: ModelFiles) -> Model:
    if model.presets.template and not why_not_rendered(model.presets.template):
        first = "{{ bos_token or '' }}" if clues.adds_first_token else ""
        jinja = first + model.presets.template
        return _supplied(model, ChatTemplate(f"from {model.presets.place}", jinja, (), "the file has none"))
    evidence = _why_chat(model, clues)
    if not evidence:
        return model
    why = f"the model has none, and {evidence}"
    if name := mistral_tokenizer.find_file(source):
        version = mistral_tokenizer.read_chat_version(source, name)
        if version.number not in VERSIONS:
            return replace(model, needs_template=f"its {name} has the unknown version {version.number}")
        return _supplied(
            model, ChatTemplate(f"Mistral v{version.number}", mistral_template(version), (), why)
        )
    if family := _family_format(model, clues):
        if clues.adds_first_token and not family.start:  # Models that share a format differ in this.
            family = replace(family, has_bos=True)
        return _supplied(model, ChatTemplate(family.name, family.jinja(clues.markers), family.stops, why))
    return replace(model, needs_template=evidence)


def _supplied(model: Model, template: ChatTemplate) -> Model:
    return replace(model.with_template(template), given_template=None, supplied_template=template)


def _why_chat(model: Model, clues: _Clues) -> str | None:
    """What shows that the model was trained to chat, if anything does."""
    if model.presets.is_for_chat:
        return f"{model.presets.place} has a chat format for it"
    if CHAT_NAME.search(clues.name):
        return "its name is a chat model's"
    if BASE_NAME.search(clues.name):
        return None
    if clues.stated_format:
        return f"its config names the chat format {clues.stated_format}"
    if model.mistral_tokenizer:
        return f"it has Mistral's {model.mistral_tokenizer}"
    if family := _by_end_token(clues):
        return f"it ends a turn with {family.end}"
    if _by_name(clues):
        return "its name is a chat model's"
    if CHAT_UNLESS_BASE.fullmatch(model.model_type) and not model.is_for_tests:
        return f"it is a {model.model_type} model that is not called a base model"
    return None


def _family_format(model: Model, clues: _Clues) -> FamilyFormat | None:
    if FORMAT_IS_A_PROGRAM.fullmatch(model.model_type):
        return None
    if family := _by_stated_format(clues) or _by_end_token(clues) or _by_name(clues):
        return family
    for family in FORMATS:
        if clues.markers and family.markers and set(family.markers) <= set(clues.markers):
            return family
        if not clues.markers and re.fullmatch(family.types, model.model_type):
            return family
    return None


def _by_stated_format(clues: _Clues) -> FamilyFormat | None:
    return next((family for family in FORMATS if clues.stated_format in family.aliases), None)


def _by_end_token(clues: _Clues) -> FamilyFormat | None:
    for family in FORMATS:
        if family.end in clues.end_tokens and set(family.markers) <= set(clues.markers):
            return family
    return None


def _by_name(clues: _Clues) -> FamilyFormat | None:
    return next((family for family in FORMATS if family.names and re.search(family.names, clues.name)), None)


def _name(*names: object) -> str:
    """Join names without their owners, whose words say nothing about the model."""
    return " ".join(str(name).rpartition("/")[2] for name in names if name).lower()


def _read_gguf(model: Model, source: ModelFiles) -> _Clues:
    header = read_header(source, model.origin.files[model.weights.files[0]], with_vocabulary=True)
    metadata = header.metadata
    end_ids = as_list(metadata.get("tokenizer.ggml.eos_token_id"))
    end_ids += as_list(metadata.get("tokenizer.ggml.eos_token_ids"))
    tokenizer = (metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre"))
    usually_adds = any(kind in ADD_FIRST_TOKEN for kind in tokenizer)
    adds_first = metadata.get("tokenizer.ggml.add_bos_token", usually_adds)
    name = _name(model.origin.name, metadata.get("general.name"), metadata.get("general.finetune"))
    end_tokens = [header.tokens[id] for id in end_ids if id in header.tokens]
    return _Clues(name, set(header.markers.values()), end_tokens, bool(adds_first))


def _read_pretrained(model: Model, source: ModelFiles) -> _Clues:
    settings = read_tokenizer_config(source)
    try:
        tokens = declared_tokens(settings)
    except UNKNOWN_LAYOUT:
        tokens = {}
    if not tokens and (file := source.find("tokenizer.json")):
        tokens = added_tokens(source, file)
    defaults = source.read_json("generation_config.json")
    end_ids = end_token_ids(defaults, model.text_config, model.config)
    ends = [token_text(settings.get("eos_token")), *map(tokens.get, end_ids)]
    name = _name(model.origin.name, model.adapter and model.adapter.base.name)
    end_tokens = [end for end in ends if isinstance(end, str)]
    adds_first = settings.get("add_bos_token") is True
    return _Clues(name, set(tokens.values()), end_tokens, adds_first, _stated_format(model, defaults))


def _stated_format(model: Model, defaults: Mapping[str, object]) -> str | None:
    """InternVL names its format in its config, and the first Qwen in its generation config."""
    for stated in (model.config.get("template"), defaults.get("chat_format")):
        if isinstance(stated, str) and re.fullmatch(r"[\w.-]+", stated) and stated not in NO_CHAT_FORMAT:
            return stated.lower()
    return None
