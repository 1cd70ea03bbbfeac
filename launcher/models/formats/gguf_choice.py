"""Chooses among the GGUF files of a repository or folder: one model's files, and its projector."""

from collections import defaultdict
from pathlib import PurePosixPath

from launcher.errors import StokerError, suggest
from launcher.models.formats.gguf_files import GgufFile, GgufFiles, Role
from launcher.models.formats.gguf_header import FILE_TYPES, Header
from launcher.models.formats.gguf_tags import model_name_in, names_with_tag, tag_in_name
from launcher.models.model_files import ModelFiles

SHAPE_KEYS = ("embedding_length", "feed_forward_length", "expert_count")
CLEARLY_LARGER = 3  # A model so much larger than all others is the one that a repository is for.
MOST_LISTED = 4


def tag_of(name: str, header: Header) -> str | None:
    """The tag that the Hub shows for a file. For a name without one, the type that its header states."""
    return tag_in_name(name) or FILE_TYPES.get(str(header.metadata.get("general.file_type")))


def named_file(files: GgufFiles, name: str, roles: tuple[Role, ...]) -> GgufFile:
    """The file of this name. It is refused unless it has one of the roles."""
    if name in files.damaged:
        raise files.damaged[name]
    file = next(file for file in files.with_role(*Role) if file.name.lower() == name.lower())
    if file.role not in roles:
        raise _not_a_model(files, file)
    return file


def files_of_one_model(files: GgufFiles, tag: str | None, roles: tuple[Role, ...]) -> list[GgufFile]:
    """The files of the model that the source is for; only those with the tag, if one is given."""
    source = files.source
    candidates = next(filter(None, map(files.with_role, roles)), [])
    if not candidates:
        raise _no_model(files)
    # A model for pictures or sound has no blocks.
    candidates = [file for file in candidates if file.start.get("block_count")] or candidates
    candidates = _main_model(source, candidates) or candidates
    if tag:
        candidates = _with_tag(files, candidates, tag)
    candidates = [file for file in candidates if _has_name_of(source, file)] or candidates
    # Fine-tunes of one model have the same header. A repository has only one, but a folder may not.
    names = {model_name_in(file.name) for file in candidates}
    if len(_by_shape(candidates)) > 1 or (source.is_local and len(names) > 1):
        raise _several_models(source, candidates)
    for name, error in files.damaged.items():
        is_meant = model_name_in(name) in names and (not tag or tag_in_name(name) == tag.upper())
        if source.is_local and is_meant:
            raise error
    return candidates


def projector_for(files: GgufFiles, model: GgufFile) -> str | None:
    """The file with the part of the model that reads images."""
    source = files.source
    hidden = model.start.get("embedding_length")
    models = files.with_role(Role.MODEL)
    is_alone = not source.is_local or len({model_name_in(file.name) for file in models}) <= 1

    def output_size(projector: GgufFile) -> object:
        return projector.start.metadata.get("clip.vision.projection_dim")

    def suits(projector: GgufFile) -> bool:
        if not is_alone:
            is_beside = PurePosixPath(projector.name).parent in PurePosixPath(model.name).parents
            return is_beside and output_size(projector) == hidden
        # Older converters wrote no `general.type`, and another size than the model's.
        is_recent = "general.type" in projector.start.metadata
        return output_size(projector) in (None, hidden) or not is_recent

    def preference(projector: GgufFile) -> tuple[bool, ...]:
        is_float16 = tag_in_name(projector.name) == "F16"
        return output_size(projector) == hidden, files.is_on_disk(projector), is_float16

    best = max(filter(suits, files.with_role(Role.PROJECTOR)), key=preference, default=None)
    return best.name if best else None


def _by_shape(files: list[GgufFile]) -> list[list[GgufFile]]:
    """The files of each model, the largest model first. Prediction heads do not make another model."""
    groups = defaultdict[str, list[GgufFile]](list)
    for file in sorted(files, key=lambda file: -file.size):
        start = file.start
        layers = start.get("block_count")
        heads = start.get("nextn_predict_layers")
        if isinstance(layers, int) and isinstance(heads, int):
            layers -= heads
        groups[repr((start.kind, layers, *map(start.get, SHAPE_KEYS)))].append(file)
    return list(groups.values())


def _main_model(source: ModelFiles, files: list[GgufFile]) -> list[GgufFile]:
    """The files of the model that the source is named after, or that dwarfs the others. Empty if none."""
    largest, *others = groups = _by_shape(files)
    named = [group for group in groups if any(_has_name_of(source, file) for file in group)]
    if len(named) == 1:
        return named[0]
    if others and not source.is_local and largest[0].size >= CLEARLY_LARGER * others[0][0].size:
        return largest
    return []


def _has_name_of(source: ModelFiles, file: GgufFile) -> bool:
    return model_name_in(file.name) == model_name_in(source.name)


def _with_tag(files: GgufFiles, candidates: list[GgufFile], tag: str) -> list[GgufFile]:
    # The header's own type often follows the vocabulary.
    whole = files.first_headers(file for file in candidates if not tag_of(file.name, file.start))
    tags = {file.name: tag_of(file.name, whole.get(file.name, file.start)) or "" for file in candidates}
    if names := names_with_tag(tags, tag):
        return [file for file in candidates if file.name in names]
    if damaged := names_with_tag({name: tag_in_name(name) or "" for name in files.damaged}, tag):
        raise files.damaged[damaged[0]]
    message = f"{files.source.name} has no GGUF file of its model for {tag}."
    raise StokerError("model-not-found", message, suggest(tag.upper(), {tags[name] or name for name in tags}))


def _as_argument(source: ModelFiles, file: GgufFile) -> str:
    """How the command line names this file."""
    if source.is_local:
        return str(source.folder / file.name)
    return f"{source.origin({}).location}:{file.name}"


def _several_models(source: ModelFiles, files: list[GgufFile]) -> StokerError:
    examples = list({model_name_in(file.name): file for file in files}.values())
    listed = ", ".join(file.name for file in examples[:MOST_LISTED])
    more = " and more" if len(examples) > MOST_LISTED else ""
    message = f"{source.folder if source.is_local else source.name} holds several models: {listed}{more}."
    fix = f"Name one file, such as {_as_argument(source, examples[0])}"
    return StokerError("model-not-found", message, fix)


def _no_model(files: GgufFiles) -> StokerError:
    if files.damaged:
        return next(iter(files.damaged.values()))
    if others := files.with_role(*Role):
        return _not_a_model(files, others[0])
    message = f"{files.source.name} has no GGUF file."
    return StokerError("model-not-found", message, "Leave out what follows the colon.")


def _not_a_model(files: GgufFiles, file: GgufFile) -> StokerError:
    source = files.source
    message = f"{source.name}: {file.name} is {file.role.value}, not a model."
    models = files.with_role(Role.MODEL)
    if file.role is Role.ADAPTER:
        fix = "Serve the PEFT adapter that it was made from, or merge it with llama-export-lora."
    elif models:
        fix = f"Name the model, such as {_as_argument(source, models[0])}"
    elif file.role is Role.DRAFTER:
        fix = f"Serve the model that it was made for, with --draft {_as_argument(source, file)}"
    else:
        fix = "Serve the model that it was made for."
    return StokerError("model-not-found", message, fix)
