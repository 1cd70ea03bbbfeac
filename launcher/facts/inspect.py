"""From the MODEL argument to a Model, refusing what is damaged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from launcher.config import Settings
from launcher.errors import StokerError, usage_error
from launcher.facts.base_reference import about_the_base, find_base
from launcher.facts.template_file import read_template_file
from launcher.models import selection
from launcher.models.adapters.adapter import read_merged
from launcher.models.adapters.adapter_files import AdapterFiles, is_adapter, read_adapter_files
from launcher.models.contradictions import require_consistent
from launcher.models.formats.gguf import gguf_names, read_gguf_models
from launcher.models.formats.pretrained import read_pretrained
from launcher.models.model import Model
from launcher.models.source import Source
from launcher.stores.ollama import OllamaSource
from launcher.stores.reference import Reference, parse_reference

T = TypeVar("T")


def inspect_model(text: str, settings: Settings) -> list[Model]:
    """The model; or, from a collection of GGUF files, each of them, best first."""
    reference = parse_reference(text, settings.revision)
    template = read_template_file(settings)

    def checked(models: list[Model], source: Source) -> list[Model]:
        if template and models[0].task != "generate":
            message = f"--chat-template is for models that generate, and {source.name} does not."
            raise usage_error(message, "Leave it out.")
        models = [model.with_template(template) for model in models]
        if not settings.force:
            require_consistent(models[0], source)
        return models

    def read(source: Source) -> list[Model] | AdapterFiles:
        with _reading_configs(source):
            is_gguf = reference.variant or (gguf_names(source) and not selection.has_other_weights(source))
            if not is_gguf and is_adapter(source):
                return read_adapter_files(source)
            models = (
                read_gguf_models(source, reference.variant, settings.task)
                if is_gguf
                else [read_pretrained(source, settings)]
            )
        if settings.base or settings.base_revision:
            flag = "--base" if settings.base else "--base-revision"
            raise usage_error(f"{flag} is for adapters, and {source.name} is a whole model.", "Leave it out.")
        return checked(models, source)

    found = read_from(reference, settings, read)
    if isinstance(found, list):
        return found

    def read_base(base: Source) -> list[Model]:
        with _reading_configs(found.source):
            model, files = read_merged(found, base, settings)
        return checked([model], files)

    try:
        return read_from(find_base(found, settings), settings, read_base)
    except StokerError as error:
        raise about_the_base(error, found, settings) from None


def for_another_model(settings: Settings, revision: str | None) -> Settings:
    """Without the settings that say how to read the one model that the user named."""
    return settings.with_flags(
        revision=revision, task=None, base=None, base_revision=None, chat_template=None
    )


def read_from(reference: Reference, settings: Settings, read: Callable[[Source], T]) -> T:
    if reference.stored:
        return read(OllamaSource(reference.text, reference.stored))
    if reference.folder:
        return read(Source.from_folder(reference.text, reference.folder))
    from launcher.stores.huggingface.hub import (
        read_repo,  # A folder is planned without the cost of this import.
    )

    return read_repo(reference.text, str(reference.repo), reference.revision, settings.offline, read)


@contextmanager
def _reading_configs(source: Source) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        what = f"its config has a value of the wrong kind ({error})"
        raise source.damaged(what, "config-invalid") from error
