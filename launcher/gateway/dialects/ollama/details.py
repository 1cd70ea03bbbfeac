"""Describes one model in Ollama's terms."""

import asyncio
import hashlib
import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from launcher.backend.api import Json
from launcher.errors import StokerError
from launcher.gateway.dialects.ollama.wire import tagged, timestamp
from launcher.gateway.model_card import ModelCard
from launcher.gateway.proxy import EngineProxy
from launcher.models.answer_rules import NEUTRAL_SAMPLING, AnswerRules, read_answer_rules
from launcher.models.formats.gguf_header import TENSOR_TYPES, UNKNOWN_TYPE, read_header
from launcher.models.model import Model
from launcher.models.model_files import ModelFiles
from launcher.models.modelfile import PARAMETERS

PRECISIONS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
OPTION_NAMES = {openai_name: name for name, (openai_name, _, _) in PARAMETERS.items()}
VOCABULARY_LISTS = ("tokens", "token_type", "merges", "scores", "precompiled_charsmap")
UNKNOWN_FAMILY = "unknown"


@dataclass(frozen=True)
class FileFacts:
    """What only the model's files say. Empty for an attached engine, or before the download."""

    rules: AnswerRules = field(default_factory=AnswerRules)
    metadata: Json = field(default_factory=dict)  # of a GGUF file, like the tensors
    tensors: list[Json] = field(default_factory=list)


# Some clients ask about every model before every request, and a vocabulary is slow to read.
_last_read: WeakKeyDictionary[EngineProxy, tuple[Model, FileFacts]] = WeakKeyDictionary()


def card_or_blank(proxy: EngineProxy) -> ModelCard:
    """A model that cannot be planned is listed too: a request for it then gives the cause."""
    return proxy.card or ModelCard()


def summary(proxy: EngineProxy) -> Json:
    """What /api/tags and /api/ps both say. Clients tell models apart by the digest, so it covers the name."""
    card = card_or_blank(proxy)
    name = tagged(proxy.name)
    digest = hashlib.sha256(json.dumps([name, card.digest]).encode()).hexdigest()
    return {"name": name, "model": name, "digest": digest, "details": _details(proxy)}


def modified_at(proxy: EngineProxy) -> str:
    return timestamp(card_or_blank(proxy).modified or proxy.created)


def capabilities(proxy: EngineProxy, rules: AnswerRules | None) -> list[str]:
    card = card_or_blank(proxy)
    has = {
        "completion": proxy.task == "generate",
        "embedding": proxy.task == "embed",
        "vision": card.takes_images,
        "tools": card.calls_tools,
        "insert": bool(rules and rules.infill),
        "thinking": card.thinks,
    }
    return [name for name, has_it in has.items() if has_it]


async def file_facts(proxy: EngineProxy, with_vocabulary: bool) -> FileFacts:
    model = card_or_blank(proxy).model
    if model is None:
        return FileFacts()
    if with_vocabulary:
        return await asyncio.to_thread(_read_files, model, with_vocabulary=True)
    if proxy not in _last_read or _last_read[proxy][0] != model:
        _last_read[proxy] = model, await asyncio.to_thread(_read_files, model, with_vocabulary=False)
    return _last_read[proxy][1]


def _read_files(model: Model, with_vocabulary: bool) -> FileFacts:
    with suppress(StokerError, OSError):
        rules = read_answer_rules(model)
        if model.weights.format != "gguf":
            return FileFacts(rules)
        origin = model.origin
        files = ModelFiles(origin.reference, origin.name, origin.folder, {})
        header = read_header(files, *model.weights.files, with_vocabulary=with_vocabulary)
        metadata = {
            key: _rounded(value) for key, value in header.metadata.items() if "chat_template" not in key
        }
        for key in (f"tokenizer.ggml.{name}" for name in VOCABULARY_LISTS):
            if key in metadata and not (with_vocabulary and isinstance(metadata[key], list)):
                metadata[key] = None
        tensors = [
            {"name": each.name, "type": TENSOR_TYPES.get(each.dtype, UNKNOWN_TYPE)[0], "shape": each.shape}
            for each in header.tensors
        ]
        return FileFacts(rules, metadata, tensors)
    return FileFacts()


def _rounded(value: object) -> object:
    """A header's floats have 32 bits, so 1e-05 is read as 9.999999747378752e-06."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.7g}") if math.isfinite(value) else None


def show_document(proxy: EngineProxy, facts: FileFacts, body: Json) -> Json:
    """As in Ollama, the request's own `system` and `options` are shown in place of the model's."""
    card = card_or_blank(proxy)
    rules = proxy.upstream.rules if proxy.upstream else facts.rules
    parameters = _parameters(proxy, rules, body.get("options", {}))
    system = body.get("system") or rules.presets.system
    modelfile = [f"FROM {tagged(proxy.name)}", *(f"PARAMETER {name} {value}" for name, value in parameters)]
    if system:
        modelfile.append(f'SYSTEM """{system}"""')
    document = {
        "modelfile": "\n".join(modelfile) + "\n",
        "parameters": "\n".join(f"{name:<30} {value}" for name, value in parameters),
        "template": _template(card, rules),
        "details": _details(proxy),
        "model_info": _model_info(proxy, facts.metadata),
        "capabilities": capabilities(proxy, rules),
        "modified_at": modified_at(proxy),
    }
    optional = {
        "system": system,
        "messages": list(map(dict, rules.presets.messages)),
        "tensors": facts.tensors,
    }
    return document | {name: value for name, value in optional.items() if value}


def _details(proxy: EngineProxy) -> Json:
    card = card_or_blank(proxy)
    family = card.family or UNKNOWN_FAMILY
    details: Json = {
        "parent_model": "",
        "format": card.format,
        "family": family,
        "families": [family],
        "parameter_size": _parameter_size(card.parameters),
        "quantization_level": PRECISIONS.get(card.precision, card.precision),
    }
    if proxy.context:
        details["context_length"] = proxy.context
    return details


def _parameter_size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    if count >= 1e6:
        return f"{count / 1e6:.2f}M"
    return f"{count / 1e3:.0f}K" if count else ""


def _model_info(proxy: EngineProxy, metadata: Json) -> Json:
    """Under GGUF's keys. Clients size their prompts by `context_length`, so that is the served one."""
    card = card_or_blank(proxy)
    family = card.family or UNKNOWN_FAMILY
    info: Json = {"general.architecture": family}
    if card.model:
        shape = card.model.shape
        info |= {
            "general.parameter_count": card.parameters,
            f"{family}.block_count": shape.layers,
            f"{family}.embedding_length": shape.hidden,
            f"{family}.attention.head_count": shape.heads,
        }
    info |= metadata
    info["general.basename"] = proxy.name.rpartition("/")[2]  # Some clients show it as the model's name.
    if proxy.context:
        info[f"{family}.context_length"] = proxy.context
    return info


def _parameters(proxy: EngineProxy, rules: AnswerRules, asked: Json) -> list[tuple[str, str]]:
    """The defaults of `options`, each value as JSON. A list has an entry for each item."""
    defaults = {**rules.sampling, **rules.presets.defaults}
    values: Json = {"num_ctx": proxy.context}
    for name, value in defaults.items():
        if value != NEUTRAL_SAMPLING.get(name):
            values[OPTION_NAMES.get(name, name)] = value
    values["stop"] = list(rules.presets.stops)
    pairs = []
    for name, value in (values | asked).items():
        items = value if isinstance(value, list) else [value]
        pairs += [(name, json.dumps(item, ensure_ascii=False)) for item in items if item is not None]
    return pairs


def _template(card: ModelCard, rules: AnswerRules) -> str:
    """The chat template in Jinja. Some clients search it for the fields of Ollama's own templates."""
    jinja = rules.template.jinja if rules.template else ""
    takes = {".Tools": card.calls_tools, ".Suffix": rules.infill}
    fields = " and ".join(name for name, is_taken in takes.items() if is_taken)
    return jinja + "{# The model takes " + fields + " #}" if fields else jinja
