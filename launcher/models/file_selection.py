"""Selects the files that a model needs: one weight format, the config, the tokenizer and any code."""

import re
from typing import Literal

from launcher.errors import StokerError
from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.units import MIB

SAFETENSORS_INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d+)(?P<ending>\.\w+)")
NOT_WEIGHTS = re.compile(
    r"training_args|optimizer|scheduler|scaler|rng_state|adapter_|openvino|ggml|tokenizer"
)
SUPPORTING = re.compile(r".+\.(json|txt|model|tiktoken|jinja|py|bpe|spm|vocab)|licen[sc]e.*|notice")
NOT_SUPPORTING = re.compile(r".+\.index\.json|trainer_state\.json|.*results\.json|stoker-manifest\.json|\..*")
STANDARD_NAME = re.compile(
    r"(\w*config|tokenizer|special_tokens_map|added_tokens|vocab|merges|chat_template)\.\w+"
    r"|(modules|config_sentence_transformers)\.json"
)
TOKENIZER = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|.+\.(model|tiktoken|spm)")
PICKLE_ENDINGS = (".bin", ".pt", ".pth")
WEIGHT_ENDINGS = (".safetensors", *PICKLE_ENDINGS)
LARGEST_INDEX_TO_FETCH = MIB

Format = Literal["safetensors", "pickle"]


def weight_files(source: ModelFiles) -> tuple[Format, dict[str, str]]:
    """The weights' format, and their real file names by the names that engines look for."""
    if files := _of_format(source, "model.safetensors", (".safetensors",)):
        if source.find(SAFETENSORS_INDEX):
            return "safetensors", files
        if len(files) == 1:
            return "safetensors", {"model.safetensors": next(iter(files.values()))}
        raise source.damaged(f"{SAFETENSORS_INDEX}, which lists the shards, is missing", "weights-missing")
    if files := _of_format(source, "pytorch_model.bin", PICKLE_ENDINGS):
        return "pickle", files
    fix = "Use a copy of the model with safetensors, PyTorch or GGUF weights."
    raise StokerError("weights-missing", f"{source.name} has no weights that Stoker can read.", fix)


def has_other_weights(source: ModelFiles) -> bool:
    """Whether there are weights that are not GGUF files, with a config."""
    return bool(source.find("config.json") and _weight_names(source, WEIGHT_ENDINGS))


def supporting_files(source: ModelFiles, weights: dict[str, str]) -> dict[str, str]:
    names = [name for name in _top_level(source) if SUPPORTING.fullmatch(name.lower())]
    files = {
        name.lower() if STANDARD_NAME.fullmatch(name.lower()) else name: name
        for name in names
        if not NOT_SUPPORTING.fullmatch(name.lower())
    }
    is_safetensors = any(name.lower().endswith(".safetensors") for name in weights)
    index = source.find(SAFETENSORS_INDEX)
    if index and is_safetensors and "model.safetensors" not in weights:
        files[SAFETENSORS_INDEX] = index
    return files


def has_tokenizer(source: ModelFiles) -> bool:
    names = [name for name in _top_level(source) if TOKENIZER.fullmatch(name.lower())]
    for name in filter(source.is_on_disk, names):
        source.start_of(name)
        if name.lower().endswith(".json") and not source.end_of(name).rstrip(b" \t\r\n\0").endswith(b"}"):
            raise source.damaged(f"{name} is cut short", "tokenizer-broken")
    return bool(names)


def all_shards(source: ModelFiles, one: str) -> list[str]:
    """Every shard that a name such as model-00001-of-00003.safetensors implies."""
    if not (parts := SHARD.fullmatch(one)):
        return [one]
    width = len(parts["number"])
    count = min(int(parts["count"]), 10_000)
    first = 0 if source.find(f"{parts['stem']}-{0:0{width}}-of-{parts['count']}{parts['ending']}") else 1
    numbers = range(first, first + count)
    return [f"{parts['stem']}-{number:0{width}}-of-{parts['count']}{parts['ending']}" for number in numbers]


def require(source: ModelFiles, names: list[str]) -> dict[str, str]:
    found = {name: actual for name in names if (actual := source.find(name))}
    if missing := [name for name in names if name not in found]:
        more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise source.damaged(f"the shard {missing[0]} is missing{more}", "weights-missing")
    return found


def _top_level(source: ModelFiles) -> list[str]:
    return sorted(name for name in source.sizes if "/" not in name and not name.startswith("."))


def _weight_names(source: ModelFiles, endings: tuple[str, ...]) -> list[str]:
    return [n for n in _top_level(source) if n.lower().endswith(endings) and not NOT_WEIGHTS.match(n.lower())]


def _of_format(source: ModelFiles, standard: str, endings: tuple[str, ...]) -> dict[str, str]:
    if source.find(standard):
        return require(source, [standard])
    names = _weight_names(source, endings)
    shard = next(filter(SHARD.fullmatch, names), None)
    index = source.find(f"{standard}.index.json")
    is_cheap = index and (source.is_on_disk(index) or source.sizes[index] < LARGEST_INDEX_TO_FETCH)
    if index and names and (is_cheap or not shard):
        return require(source, _listed_in(source, index))
    return require(source, all_shards(source, shard) if shard else names)


def _listed_in(source: ModelFiles, index: str) -> list[str]:
    weight_map = source.read_json(index, HEADER_LIMIT, "weights-corrupt").get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise source.damaged(f"{index} lists no shards")
    return sorted(set(names))
