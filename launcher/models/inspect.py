"""From the MODEL argument to a Model, refusing what is damaged."""

from collections.abc import Callable
from typing import TypeVar

from launcher.errors import usage_error
from launcher.models import selection
from launcher.models.contradictions import require_consistent
from launcher.models.gguf import gguf_names, read_gguf_models
from launcher.models.model import Model
from launcher.models.ollama import OllamaSource
from launcher.models.pretrained import read_pretrained
from launcher.models.reference import Reference, parse_reference
from launcher.models.source import Source
from launcher.models.template_file import read_template_file
from launcher.settings import Settings

T = TypeVar("T")


def inspect_model(text: str, settings: Settings) -> list[Model]:
    """The model; or, from a collection of GGUF files, each of them, best first."""
    reference = parse_reference(text, settings.revision)
    template = read_template_file(settings)

    def read(source: Source) -> list[Model]:
        try:
            is_gguf = reference.variant or (gguf_names(source) and not selection.has_other_weights(source))
            models = (
                read_gguf_models(source, reference.variant, settings.task)
                if is_gguf
                else [read_pretrained(source, settings)]
            )
        except (TypeError, AttributeError, ValueError, RecursionError) as error:
            what = f"its config has a value of the wrong kind ({error})"
            raise source.damaged(what, "config-invalid") from error
        if template and models[0].task != "generate":
            message = f"--chat-template is for models that generate, and {source.name} does not."
            raise usage_error(message, "Leave it out.")
        models = [model.with_template(template) for model in models]
        if not settings.force:
            require_consistent(models[0], source)
        return models

    return read_from(reference, settings, read)


def for_another_model(settings: Settings, revision: str | None) -> Settings:
    """Without the settings that say how to read the one model that the user named."""
    return settings.changed(revision=revision, task=None, base=None, base_revision=None, chat_template=None)


def read_from(reference: Reference, settings: Settings, read: Callable[[Source], T]) -> T:
    if reference.stored:
        return read(OllamaSource(reference.text, reference.stored))
    if reference.folder:
        return read(Source.from_folder(reference.text, reference.folder))
    from launcher.models.hub import read_repo  # A folder is planned without the cost of this import.

    return read_repo(reference.text, str(reference.repo), reference.revision, settings.offline, read)
