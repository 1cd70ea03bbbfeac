"""Reads the Model that a MODEL argument names, and refuses one that is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from launcher.config import Settings, Task
from launcher.errors import StokerError, usage_error
from launcher.facts.base_reference import about_the_base, find_base
from launcher.facts.template_file import read_template_file
from launcher.models import file_selection
from launcher.models.adapters.adapter import read_merged
from launcher.models.adapters.adapter_files import AdapterFiles, is_adapter, read_adapter_files
from launcher.models.contradictions import require_consistent
from launcher.models.formats.gguf import gguf_names, read_gguf_models
from launcher.models.formats.transformers_files import read_pretrained
from launcher.models.model import ChatTemplate, Model
from launcher.models.model_files import ModelFiles
from launcher.stores.model_store import Reference
from launcher.stores.table import parse_reference


@dataclass(frozen=True)
class ReadOptions:
    """The settings that decide how a model is read. Those after `force` are for the model that is served."""

    home: Path
    offline: bool = False
    force: bool = False
    task: Task | None = None
    base: str | None = None
    base_revision: str | None = None
    template: ChatTemplate | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> "ReadOptions":
        return cls(
            settings.home,
            settings.offline,
            settings.force,
            settings.task,
            settings.base,
            settings.base_revision,
            read_template_file(settings),
        )


def inspect_model(text: str, settings: Settings) -> list[Model]:
    """Read the model that the user named."""
    return read_model(parse_reference(text, settings.revision), ReadOptions.from_settings(settings))


def read_model(reference: Reference, options: ReadOptions) -> list[Model]:
    """The model; or, from a collection of GGUF files, each of them, best first."""
    reader = partial(_read_model_or_adapter, reference.variant, options)
    found = reference.store.read(reference, reader, options.home, options.offline)
    if isinstance(found, list):
        return found
    try:
        base = find_base(found, options.base, options.base_revision, options.home)
        return base.store.read(base, partial(_read_with_base, found, options), options.home, options.offline)
    except StokerError as error:
        raise about_the_base(error, found, options.base) from None


def _read_model_or_adapter(
    variant: str | None, options: ReadOptions, source: ModelFiles
) -> list[Model] | AdapterFiles:
    with _reading_configs(source):
        if variant or (gguf_names(source) and not file_selection.has_other_weights(source)):
            models = read_gguf_models(source, variant, options.task)
        elif is_adapter(source):
            return read_adapter_files(source)
        else:
            models = [read_pretrained(source, options.task)]
    if options.base or options.base_revision:
        flag = "--base" if options.base else "--base-revision"
        raise usage_error(f"{flag} is for adapters, and {source.name} is a whole model.", "Leave it out.")
    return _checked(models, source, options)


def _read_with_base(adapter: AdapterFiles, options: ReadOptions, base: ModelFiles) -> list[Model]:
    with _reading_configs(adapter.source):
        model, files = read_merged(adapter, base, options.task)
    return _checked([model], files, options)


def _checked(models: list[Model], source: ModelFiles, options: ReadOptions) -> list[Model]:
    """Apply the user's chat template, and refuse files that contradict each other."""
    if options.template and models[0].task != "generate":
        message = f"--chat-template is for models that generate, and {source.name} does not."
        raise usage_error(message, "Leave it out.")
    models = [model.with_template(options.template) for model in models]
    if not options.force:
        require_consistent(models[0], source)
    return models


@contextmanager
def _reading_configs(source: ModelFiles) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        what = f"its config has a value of the wrong kind ({error})"
        raise source.damaged(what, "config-invalid") from error
