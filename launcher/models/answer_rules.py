"""What a model's files decide about its answers. It is read here once, and each engine is told."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from typing_extensions import NotRequired, TypedDict

from launcher.chat_formats.reasoning_parser import Markers, markers_of
from launcher.chat_formats.tool_formats import ToolFormat
from launcher.errors import StokerError
from launcher.files import decode, file_stamp
from launcher.models.chat_templates import template_for
from launcher.models.config_values import as_list
from launcher.models.formats.gguf_header import read_header
from launcher.models.formats.mistral_tokenizer import NAMED_TOKENS, read_vocabulary
from launcher.models.infill import Infill, find_infill
from launcher.models.model import Model
from launcher.models.model_files import ModelFiles
from launcher.models.presets import Presets
from launcher.models.templates.prompt import PromptTemplate
from launcher.models.templates.turn_end import unlisted_turn_end
from launcher.models.vocabulary import declared_tokens, end_token_ids, special_tokens

# What holds where the model says nothing: its own distribution, unchanged.
NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (1e-6, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
# With these a model waits for the result of a tool.
CALL_ENDS = ("<|call|>", "<|calls|>", "<|eom_id|>", "<|observation|>", "<|tool_response>")
GGUF_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
GGUF_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
GGUF_TOKEN_KEYS |= {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
FILES_KEPT = 32  # What a vocabulary gave is kept by its file's stamp, for a model that is loaded again.


@dataclass(frozen=True)
class AnswerRules:
    """Empty for an attached engine, whose files we do not see, and for a model that does not generate."""

    template: PromptTemplate | None = None  # None also if the user has given the engine one of its own
    end_tokens: Mapping[int, str] = field(default_factory=dict)  # the text is "" for an ordinary token
    sampling: Mapping[str, float] = field(default_factory=dict)  # for what a request leaves out
    infill: Infill | None = None
    markers: Mapping[str, int] = field(default_factory=dict)  # the special and added tokens, with their ids
    tokenizer: Path | None = None  # the model's tokenizer.json
    plain_markers: Collection[str] = ()  # those that it does not call special, so that a reply shows them
    presets: Presets = field(default_factory=Presets)

    @property
    def tool_format(self) -> ToolFormat | None:
        """How the model writes a call, if its template is known and has one of the common formats."""
        return self.template.tool_format if self.template else None

    @property
    def thought_markers(self) -> Markers | None:
        """Those around the model's thought, if its template is known and has some."""
        return markers_of(self.template.jinja) if self.template else None


@dataclass(frozen=True)
class _Stated:
    """What the files of either format say."""

    markers: Mapping[int, str]
    special_tokens: Mapping[str, str]
    end_ids: Iterable[object]
    sampling: Mapping[str, object]
    tokenizer: Path | None = None
    plain_markers: Collection[str] = ()


class _AddedToken(TypedDict):
    id: int
    content: str
    special: NotRequired[bool]


class _TokenizerFile(TypedDict, total=False):
    added_tokens: list[_AddedToken]


def read_answer_rules(model: Model, prepared: Path | None = None) -> AnswerRules:
    """Read the rules of a model whose files are on the disk. `prepared` is the folder that is served."""
    if model.task != "generate":
        return AnswerRules(presets=model.presets)
    stated = _read_gguf(model) if model.weights.format == "gguf" else _read_pretrained(model)
    ids = {text: id for id, text in stated.markers.items()}
    template = _template(model, stated.special_tokens)
    given = (*stated.end_ids, ids.get(stated.special_tokens.get("eos_token", "")))
    known = [id for id in given if type(id) is int and 0 <= id < (model.shape.vocabulary or 2**31)]
    end_tokens = {id: stated.markers.get(id, "") for id in known}
    if template and (turn_end := unlisted_turn_end(template, ids, end_tokens.values())):
        end_tokens[ids[turn_end]] = turn_end
    end_tokens |= {
        ids[text]: text for text in CALL_ENDS if text in ids and text in (model.chat_template or "")
    }
    # An engine may leave a special token out of the text in which it looks for stop strings.
    end_tokens |= {ids[text]: text for text in model.presets.stops if text in ids}
    return AnswerRules(
        template,
        end_tokens,
        _sampling(stated.sampling, model.presets.defaults),
        find_infill(ids, stated.special_tokens),
        ids,
        prepared / "tokenizer.json" if prepared and model.mistral_tokenizer else stated.tokenizer,
        stated.plain_markers,
        model.presets,
    )


def _template(model: Model, named: Mapping[str, str]) -> PromptTemplate | None:
    if supplied := template_for(model):
        return PromptTemplate(supplied.jinja, named)
    if model.default_template is None:
        return None
    return PromptTemplate(model.default_template, named, model.tool_template, model.vision)


def _sampling(in_files: Mapping[str, object], presets: Mapping[str, object]) -> dict[str, float]:
    stated = {**in_files, **presets}
    sampling = dict(NEUTRAL_SAMPLING)
    for name, (least, most) in SAMPLING_RANGES.items():
        value = stated.get(name)
        if isinstance(value, int | float) and least <= value <= most:
            sampling[name] = int(value) if name == "top_k" else round(float(value), 6)  # GGUF has float32.
    if stated.get("do_sample") is False and "temperature" not in presets:
        sampling["temperature"] = 0.0
    return sampling


def _read_gguf(model: Model) -> _Stated:
    origin = model.origin
    file = model.weights.files[0]
    return _read_gguf_file(origin.name, origin.folder, file, file_stamp(origin.folder / file))


@lru_cache(maxsize=FILES_KEPT)
def _read_gguf_file(model_name: str, folder: Path, file: str, stamp: object) -> _Stated:
    source = ModelFiles(model_name, model_name, folder, {})
    header = read_header(source, file, with_vocabulary=True)
    metadata = header.metadata
    markers = header.markers
    named = {}
    for name, key in GGUF_TOKEN_KEYS.items():
        id = metadata.get(f"tokenizer.ggml.{key}_token_id")
        if isinstance(id, int) and id in header.tokens:
            named[f"{name}_token"] = markers[id] = header.tokens[id]
    end_ids = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    end_ids += as_list(metadata.get("tokenizer.ggml.eos_token_ids"))  # as Ollama writes them
    sampling = {
        name: metadata.get(f"general.sampling.{GGUF_SAMPLING_KEYS.get(name, name)}")
        for name in SAMPLING_RANGES
    }
    return _Stated(markers, named, end_ids, sampling)


def _read_pretrained(model: Model) -> _Stated:
    paths = {name: origin.folder / origin.files[name] for name, origin in model.origin_by_file.items()}

    def read(name: str) -> dict[str, Any]:
        if name not in paths:
            return {}
        origin = model.origin_by_file[name]
        source = ModelFiles(origin.reference, origin.name, origin.folder, {origin.files[name]: 0})
        return source.read_json(origin.files[name])

    settings = read("tokenizer_config.json")
    generation = read("generation_config.json")
    markers = {id: text for text, id in read("added_tokens.json").items()} | declared_tokens(settings)
    tokenizer = paths.get("tokenizer.json")
    added = _added_tokens(tokenizer, file_stamp(tokenizer)) if tokenizer else []
    markers |= {token["id"]: token["content"] for token in added}
    plain = [token["content"] for token in added if not token.get("special")]
    if "added_tokens_decoder" not in settings:  # Only then does transformers read the older file.
        settings |= read("special_tokens_map.json")
    if model.mistral_tokenizer:
        markers = dict(read_vocabulary(paths[model.mistral_tokenizer]).special)
        settings |= NAMED_TOKENS
    end_ids = end_token_ids(generation, model.text_config, model.config)
    return _Stated(markers, special_tokens(settings), end_ids, generation, tokenizer, plain)


@lru_cache(maxsize=FILES_KEPT)
def _added_tokens(path: Path, stamp: object) -> list[_AddedToken]:
    """Read them without making Python objects of the whole vocabulary."""
    try:
        document = TypeAdapter(_TokenizerFile).validate_json(decode(path.read_bytes()))
    except (ValidationError, UnicodeError) as error:
        raise StokerError("tokenizer-broken", f"{path} is not a tokenizer's JSON.") from error
    return document.get("added_tokens", [])
