"""Models in GGUF files: one file, a split one, or a repository of several precisions."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from launcher.config import Task
from launcher.errors import StokerError, suggest
from launcher.models.file_selection import SHARD, all_shards, require
from launcher.models.formats.gguf_header import Header, read_header
from launcher.models.formats.gguf_shape import read_gguf_config, read_gguf_shape
from launcher.models.formats.gguf_task import GgufTask, read_gguf_task
from launcher.models.model import Model, Quantization, Weights
from launcher.models.model_files import ModelFiles, starts_as_gguf

TYPE_IN_NAME = re.compile(
    r"(?<![a-z0-9])(?:(?:i|t)?q\d(?:_[a-z0-9]{1,3})*|b?f16|f32|mxfp4)(?![a-z0-9])", re.I
)
FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    32: "BF16", 38: "MXFP4",
}  # fmt: skip
PLAIN = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
NOT_MODELS = re.compile(r"mmproj|imatrix|^\.", re.I)


def gguf_names(source: ModelFiles) -> list[str]:
    """One name for each model: a split model is listed by its first part."""
    names = [name for name in source.sizes if name.lower().endswith(".gguf")]
    if not names and source.is_local and not source.find("config.json"):
        readable = (name for name in source.sizes if os.access(source.folder / name, os.R_OK))
        names = [name for name in readable if starts_as_gguf(source.folder / name)]
    names = [name for name in names if not NOT_MODELS.search(PurePosixPath(name).name)]
    return sorted({all_shards(source, name)[0] for name in names})


def read_gguf_models(source: ModelFiles, variant: str | None, task: Task | None = None) -> list[Model]:
    """A Model for each matching file, largest first. They count as one model, so one header is read."""
    choices = [
        list(require(source, all_shards(source, name)).values()) for name in _matching(source, variant)
    ]
    choices.sort(key=lambda names: (_type_in_name(names[0]) == "F32", -_total_size(source, names)))
    sample = next((names for names in choices if all(map(source.is_on_disk, names))), choices[0])
    header = read_header(source, *sample)
    metadata = header.metadata
    if header.get("vision.block_count") is not None:
        message = f"{source.name} has its image encoder in the same file, which only Ollama's engine reads."
        raise StokerError("architecture-unsupported", message, "Serve this model from the Hub.")
    try:
        purpose = read_gguf_task(source.name, header, task)
        config = read_gguf_config(header)
        shape = read_gguf_shape(header)
    except ValueError as error:
        raise source.damaged(f"its GGUF header cannot be used: {error}", "config-invalid") from error
    shape = replace(shape, context=min(shape.context, purpose.context or shape.context))
    tokenizer = _own_tokenizer(source, metadata)
    templates = (text for key, text in metadata.items() if key.startswith("tokenizer.chat_template"))
    template = "\n".join(text for text in templates if isinstance(text, str)) or None
    default = metadata.get("tokenizer.chat_template")  # or only a name, such as chatml
    projector = None if purpose.pooling else _projector(source, shape.hidden)

    def model(names: list[str]) -> Model:
        origin = source.origin({name: name for name in (*names, projector, tokenizer) if name})
        if source.is_local:
            part = SHARD.fullmatch(names[0])
            stem = part["stem"] if part else re.sub(r"(?i)\.(gguf|bin)$", "", names[0])
            origin = replace(origin, name=source.name_of(stem))
        return Model(
            origin,
            config,
            config,
            header.kind,
            header.kind,
            shape,
            _weights(source, names, sample, header, projector),
            vision=bool(projector),
            chat_template=template,
            default_template=default if isinstance(default, str) and "{" in default else None,
            tool_template=metadata.get("tokenizer.chat_template.tool_use"),
            task=purpose.task,
            pooling=purpose.pooling,
        )

    return list(map(model, choices))


def _weights(
    source: ModelFiles, names: list[str], sample: list[str], header: Header, projector: str | None
) -> Weights:
    """Describe the files `names`, from the header of the files `sample`, which may have another type."""
    stored = _total_size(source, names)
    file_type = header.metadata.get("general.file_type")
    stated = FILE_TYPES.get(file_type) if names is sample and isinstance(file_type, int) else None
    label = stated or _type_in_name(names[0]) or "GGUF"
    digit = re.search(r"\d", label)
    bits = int(digit[0]) if digit else 8 * stored // header.parameters
    # Some repositories have files with prediction heads and files without, under other names.
    is_like_sample = not _are_several_models([names[0], sample[0]])
    embedding = sum(tensor.stored_bytes for tensor in header.tensors if tensor.name == "token_embd.weight")
    prediction_layers = sum(tensor.name.endswith(".nextn.eh_proj.weight") for tensor in header.tensors)
    return Weights(
        "gguf",
        tuple(names),
        stored,
        header.parameters,
        PLAIN.get(label, "float16"),
        plain_values=0,
        packed_bytes=stored,
        quantization=None if label in PLAIN else Quantization(label, bits),
        expert_values=sum(tensor.values for tensor in header.tensors if "_exps." in tensor.name),
        has_output_layer=any(tensor.name == "output.weight" for tensor in header.tensors),
        embedding_bytes=embedding * stored // _total_size(source, sample),
        projector=projector,
        projector_bytes=source.sizes[projector] if projector else 0,
        prediction_layers=prediction_layers if is_like_sample else 0,
    )


def _total_size(source: ModelFiles, names: list[str]) -> int:
    return sum(source.sizes[name] for name in names)


def _own_tokenizer(source: ModelFiles, metadata: Mapping[str, Any]) -> str | None:
    """The tokenizer file beside a model that Stoker converted to embed or rerank."""
    if GgufTask.KEY not in metadata:
        return None
    if not (found := source.find(GgufTask.TOKENIZER)):
        message = f"{source.name} has no {GgufTask.TOKENIZER}, which was converted with it."
        raise StokerError("tokenizer-broken", message, "Copy that file too, or serve the original model.")
    return found


def _matching(source: ModelFiles, variant: str | None) -> list[str]:
    if variant and (actual := source.find(variant)):
        return [actual]
    names = gguf_names(source)
    matching = [name for name in names if variant is None or _type_in_name(name) == variant.upper()]
    if not matching:
        types = {_type_in_name(name) or name for name in names}
        fix = suggest(variant or "", types) if names else "Leave out what follows the colon."
        raise StokerError("model-not-found", f"{source.name} has no GGUF file for {variant}.", fix)
    if _are_several_models(matching) and source.is_local:
        fix = f"Name one file, such as {source.folder / matching[0]}"
        raise StokerError("model-not-found", f"{source.folder} holds several models.", fix)
    return matching


def _are_several_models(names: list[str]) -> bool:
    stems = {TYPE_IN_NAME.sub("", PurePosixPath(name).name.lower()).split("-0000")[0] for name in names}
    return len(stems) > 1


def _projector(source: ModelFiles, hidden: int) -> str | None:
    """The model's vision projector. A folder may hold other models' too, so there its header must agree."""
    names = source.projector_names()
    if names and source.is_local:
        is_alone = not _are_several_models([name for name in gguf_names(source) if name not in names])
        names = [name for name in names if is_alone and _projects_to(source, name) == hidden]
    return min(
        names, key=lambda name: (not source.is_on_disk(name), _type_in_name(name) != "F16"), default=None
    )


def _projects_to(source: ModelFiles, name: str) -> object:
    try:
        return read_header(source, name).metadata.get("clip.vision.projection_dim")
    except StokerError:
        return None


def _type_in_name(name: str) -> str | None:
    found = TYPE_IN_NAME.findall(name)
    return found[-1].upper() if found else None
