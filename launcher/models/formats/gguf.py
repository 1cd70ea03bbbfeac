"""Models in GGUF files: one file, a split one, or a repository of several precisions."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.config import Task
from launcher.errors import StokerError
from launcher.models.drafters import why_not_for
from launcher.models.file_selection import all_shards
from launcher.models.formats.gguf_choice import files_of_one_model, named_file, projector_for, tag_of
from launcher.models.formats.gguf_drafters import METHODS, drafting_method, read_drafter_facts
from launcher.models.formats.gguf_files import SAMPLED_PARTS, GgufFile, GgufFiles, Role, gguf_names
from launcher.models.formats.gguf_header import Header
from launcher.models.formats.gguf_shape import read_gguf_config, read_gguf_shape
from launcher.models.formats.gguf_tags import ANY_FILE, stem_of, tag_in_name
from launcher.models.formats.gguf_task import GgufTask, read_gguf_task
from launcher.models.model import Model, Quantization, Weights
from launcher.models.model_files import ModelFiles

PLAIN = {"F32": "float32", "FP32": "float32", "F16": "float16", "FP16": "float16", "BF16": "bfloat16"}
F32 = "0"  # the tensor type that every engine reads; it stands for one that was not read
FEWEST_PLAIN_BITS = 12  # A file with fewer is quantised, as gpt-oss's experts are in its "F16" file.
ENOUGH_DRAFT_BITS = 8  # More would only make a draft slower: the model checks every guess.
SMALLEST_SHARE = 1 / 16  # A file with fewer of the model's parameters holds only a piece of it.


def has_gguf_model(source: ModelFiles) -> bool:
    return bool(GgufFiles(source, gguf_names(source)).with_role(Role.MODEL))


def read_gguf_models(
    source: ModelFiles, variant: str | None, task: Task | None = None, as_draft: bool = False
) -> list[Model]:
    """A Model for each matching file of one model, largest first. `as_draft` also allows a drafter."""
    roles = (Role.MODEL, Role.DRAFTER) if as_draft else (Role.MODEL,)
    if variant and (actual := source.find(variant)):
        first_part = all_shards(source, actual)[0]
        files = GgufFiles(source, sorted({first_part, *gguf_names(source)}))
        chosen = [named_file(files, first_part, roles)]
    else:
        files = GgufFiles(source, gguf_names(source))
        tag = None if (variant or "").lower() == ANY_FILE else variant
        chosen = files_of_one_model(files, tag, roles)
    models = list(_read_models(files, chosen, task))
    most = max(model.weights.parameters for model in models)
    models = [model for model in models if model.weights.parameters >= SMALLEST_SHARE * most]
    if as_draft or models[0].task != "generate":
        return models
    drafter = _drafter_for(files, models[0])
    return [replace(model, drafter=drafter) for model in models]


def best_draft(choices: list[Model]) -> Model:
    """Of one model's files, largest first, the one to draft with."""
    for choice in choices:
        if choice.weights.quantization and choice.weights.quantization.bits <= ENOUGH_DRAFT_BITS:
            return choice
    return choices[-1]


def _read_models(files: GgufFiles, chosen: list[GgufFile], task: Task | None) -> Iterator[Model]:
    """Read one file's header whole. Of the others, the vocabulary and most parts are skipped."""
    chosen = sorted(chosen, key=lambda file: (tag_in_name(file.name) == "F32", -file.size))
    sample = next(filter(files.is_on_disk, chosen), chosen[0])
    sample_header = files.header(*sample.parts)
    others = files.first_headers(file for file in chosen if file is not sample)
    for file in chosen:
        if file is sample:
            yield _read_model(files, file, sample_header, task)
        elif file.name in files.damaged:
            if files.is_on_disk(file):
                raise files.damaged[file.name]
        elif len(file.parts) <= SAMPLED_PARTS:
            yield _read_model(files, file, others[file.name], task)
        else:
            header = _completed(others[file.name], file.size, sample_header)
            yield _read_model(files, file, header, task)


def _completed(first_parts: Header, size: int, sample: Header) -> Header:
    """A split file's header. Its further tensors are those of another precision, scaled to fill `size`."""
    known = {tensor.name for tensor in first_parts.tensors}
    further = [tensor for tensor in sample.tensors if tensor.name not in known]
    room = size - sum(tensor.stored_bytes for tensor in first_parts.tensors)
    scale = room / max(1, sum(tensor.stored_bytes for tensor in further))
    scaled = [replace(tensor, dtype=F32, stored_bytes=int(scale * tensor.stored_bytes)) for tensor in further]
    return replace(first_parts, tensors=first_parts.tensors + scaled)


def _read_model(files: GgufFiles, file: GgufFile, header: Header, task: Task | None) -> Model:
    source = files.source
    metadata = header.metadata
    drafts_by = drafting_method(header)
    try:
        purpose = GgufTask("generate") if drafts_by else read_gguf_task(source.name, header, task)
        if header.get("block_count") is None:
            message = f"{source.name}: {file.name} has the architecture {header.kind}, and no language model."
            raise StokerError("architecture-unsupported", message, "Choose a model for text.")
        config = read_gguf_config(header)
        shape = read_gguf_shape(header)
        drafter_facts = read_drafter_facts(header)
    except ValueError as error:
        raise source.damaged(f"its GGUF header cannot be used: {error}", "config-invalid") from error
    templates = (text for key, text in metadata.items() if key.startswith("tokenizer.chat_template"))
    default = metadata.get("tokenizer.chat_template")  # or only a name, such as chatml
    projector = None if purpose.pooling or drafts_by else projector_for(files, file)
    needed = (*file.parts, projector, _own_tokenizer(source, header))
    origin = source.origin({name: name for name in needed if name})
    if source.is_local:
        origin = replace(origin, name=source.name_of(stem_of(file.name)))
    return Model(
        origin,
        config,
        config,
        header.kind,
        header.kind,
        replace(shape, context=min(shape.context, purpose.context or shape.context)),
        _weights(source, file, header, projector),
        vision=bool(projector),
        chat_template="\n".join(text for text in templates if isinstance(text, str)) or None,
        default_template=default if isinstance(default, str) and "{" in default else None,
        tool_template=metadata.get("tokenizer.chat_template.tool_use"),
        task=purpose.task,
        pooling=purpose.pooling,
        drafts_by=drafts_by,
        drafter_facts=drafter_facts,
    )


def _weights(source: ModelFiles, file: GgufFile, header: Header, projector: str | None) -> Weights:
    tag = tag_of(file.name, header) or "GGUF"
    bits = 8 * file.size // max(1, header.parameters)
    quantization = None
    if tag not in PLAIN or bits < FEWEST_PLAIN_BITS:
        digit = None if tag in PLAIN else re.search(r"\d", tag)
        quantization = Quantization(tag, int(digit[0]) if digit else bits)
    stored_bytes = {tensor.name: tensor.stored_bytes for tensor in header.tensors}
    experts = [tensor for tensor in header.tensors if "_exps." in tensor.name]
    return Weights(
        "gguf",
        file.parts,
        file.size,
        header.parameters,
        PLAIN.get(tag, "float16"),
        plain_values=0,
        packed_bytes=file.size,
        quantization=quantization,
        expert_values=sum(tensor.values for tensor in experts),
        has_output_layer="output.weight" in stored_bytes,
        embedding_bytes=stored_bytes.get("token_embd.weight", 0),
        output_bytes=stored_bytes.get("output.weight", 0),
        expert_bytes=sum(tensor.stored_bytes for tensor in experts),
        projector=projector,
        projector_bytes=source.sizes[projector] if projector else 0,
        prediction_layers=_prediction_layers(header),
    )


def _prediction_layers(header: Header) -> int:
    stored = sum(tensor.name.endswith(".nextn.eh_proj.weight") for tensor in header.tensors)
    return min(stored, header.number("nextn_predict_layers"))


def _own_tokenizer(source: ModelFiles, header: Header) -> str | None:
    """The tokenizer file beside a model that Stoker converted to embed or rerank."""
    if GgufTask.KEY not in header.metadata:
        return None
    if not (found := source.find(GgufTask.TOKENIZER)):
        message = f"{source.name} has no {GgufTask.TOKENIZER}, which was converted with it."
        raise StokerError("tokenizer-broken", message, "Copy that file too, or serve the original model.")
    return found


def _drafter_for(files: GgufFiles, model: Model) -> Model | None:
    """The best of the drafters that are published with the model. One that is on the disk comes first."""
    listed = sorted(files.with_role(Role.DRAFTER), key=lambda file: -file.size)
    headers = files.first_headers(file for file in listed if len(file.parts) <= SAMPLED_PARTS)
    drafters = []
    for file in listed:
        if file.name in headers:
            with suppress(StokerError):  # The model runs without it.
                drafters.append(_read_model(files, file, headers[file.name], None))
    drafters = [drafter for drafter in drafters if not why_not_for(drafter, model)]
    drafters = [drafter for drafter in drafters if drafter.is_downloaded] or drafters
    for method in METHODS:
        if alike := [drafter for drafter in drafters if drafter.drafts_by == method]:
            return best_draft(alike)
    return None
