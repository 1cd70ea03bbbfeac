"""Reads the Model that a MODEL argument names, with an adapter's base, and refuses one that is damaged."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from launcher.config import Hub, Settings
from launcher.errors import StokerError, usage_error
from launcher.facts.sound_starts import has_started
from launcher.facts.template_file import read_template_file
from launcher.models import file_selection
from launcher.models.adapters.adapter import read_merged
from launcher.models.adapters.adapter_files import AdapterFiles, is_adapter, read_adapter_files
from launcher.models.contradictions import require_consistent
from launcher.models.formats.drafter_checkpoints import drafter_kind, read_drafter
from launcher.models.formats.gguf import has_gguf_model, read_gguf_models
from launcher.models.formats.gguf_files import gguf_names
from launcher.models.formats.gguf_tags import names_with_tag, tags_of_models
from launcher.models.formats.transformers_files import read_pretrained
from launcher.models.missing_template import with_chat_format
from launcher.models.model import ChatTemplate, Model
from launcher.models.model_files import ModelFiles
from launcher.stores import short_names
from launcher.stores.model_store import Reference
from launcher.stores.table import DEFAULT_STORE, hub_of, parse_reference, remote_stores


def inspect_model(text: str, settings: Settings, as_draft: bool = False) -> list[Model]:
    """Read the model that `text` names; or, from a collection of GGUF files, each of them, best first."""
    reference = parse_reference(text, settings.revision, settings.hub)
    if not short_names.is_short(text):
        return _inspect(reference, settings, as_draft)
    if reference.variant:  # as in qwen3:8b
        raise short_names.not_found(text, settings)
    try:
        return _inspect(reference, settings, as_draft)  # The Hub's oldest ids, such as gpt2, have no owner.
    except StokerError as error:
        is_about_the_name = not settings.revision and "base" not in error.details
        if error.cause in ("model-not-found", "hub-unreachable") and is_about_the_name:
            raise short_names.not_found(text, settings, error) from None
        raise


def _inspect(reference: Reference, settings: Settings, as_draft: bool) -> list[Model]:
    gguf_type = None if as_draft else settings.gguf_type
    template = read_template_file(settings)

    def read_model_or_adapter(source: ModelFiles) -> list[Model] | AdapterFiles:
        with _reading_configs(source):
            if reference.variant or _is_gguf(source, gguf_type):
                models = read_gguf_models(source, reference.variant or gguf_type, settings.task, as_draft)
            elif is_adapter(source):
                return read_adapter_files(source)
            elif source.find("config.json") and drafter_kind(source.read_json("config.json")):
                return [read_drafter(source, as_draft)]
            else:
                models = [read_pretrained(source, settings.task)]
        if settings.base or settings.base_revision:
            flag = "--base" if settings.base else "--base-revision"
            raise usage_error(f"{flag} is for adapters, and {source.name} is a whole model.", "Leave it out.")
        return _checked(models, source, template, settings, as_draft)

    def read_with_base(adapter: AdapterFiles, base: ModelFiles) -> list[Model]:
        with _reading_configs(adapter.source):
            model, files = read_merged(adapter, base, settings.task)
        return _checked([model], files, template, settings, as_draft)

    found = reference.store.read(reference, read_model_or_adapter, settings.home, settings.offline)
    if isinstance(found, list):
        return found
    try:
        base = _find_base(found, settings, hub_of(reference, settings.hub))
        return base.store.read(base, partial(read_with_base, found), settings.home, settings.offline)
    except StokerError as error:
        raise _about_the_base(error, found, settings.base) from None


def for_another_model(settings: Settings, revision: str | None = None) -> Settings:
    """The settings without those that describe the served model, to read a draft or another one with."""
    return settings.with_flags(
        revision=revision, task=None, base=None, base_revision=None, chat_template=None
    )


def _is_gguf(source: ModelFiles, gguf_type: str | None) -> bool:
    """Whether to read the source's GGUF files. Beside other weights, only for a type that is asked for."""
    names = gguf_names(source)
    is_asked_for = gguf_type and names_with_tag(tags_of_models(names), gguf_type)
    if not names or (file_selection.has_other_weights(source) and not is_asked_for):
        return False
    return not is_adapter(source) or has_gguf_model(source)  # An adapter may bring a GGUF copy of itself.


def _checked(
    models: list[Model], source: ModelFiles, template: ChatTemplate | None, settings: Settings, as_draft: bool
) -> list[Model]:
    """Apply the user's chat template and presets, and refuse files that contradict each other."""
    if template and models[0].task != "generate":
        message = f"--chat-template is for models that generate, and {source.name} does not."
        raise usage_error(message, "Leave it out.")
    presets = source.presets() if as_draft else source.presets().with_settings(settings, models[0].task)
    models = [replace(model.with_template(template), presets=presets) for model in models]
    with _reading_configs(source):
        models = with_chat_format(models, source)
    if not settings.force:
        require_consistent(models[0], source, has_started(settings.home, models[0]))
    return models


@contextmanager
def _reading_configs(source: ModelFiles) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        what = f"its config has a value of the wrong kind ({error})"
        raise source.damaged(what, "config-invalid") from error


def _find_base(adapter: AdapterFiles, settings: Settings, hub: Hub) -> Reference:
    """An adapter's base model: the one that --base names, or else the one on `hub` that its config names."""
    revision = settings.base_revision
    if settings.base:
        named = parse_reference(settings.base, revision, settings.hub)
        if named.variant:
            message = f"--base {settings.base} is a GGUF file, which peft cannot merge into."
            raise StokerError("base-mismatch", message, "Give the model with safetensors or PyTorch weights.")
        return named
    name = adapter.source.name
    stated = str(adapter.config.get("base_model_name_or_path") or "").strip()
    if not stated:
        message = f"{name} is an adapter, and does not say which model it was trained on."
        raise StokerError("model-not-found", message, "Name that with --base MODEL.")
    if os.path.isdir(os.path.expanduser(stated)):
        return parse_reference(stated, revision)
    if ":" not in stated and DEFAULT_STORE.resolve(stated, None):  # With a colon, it is a path on Windows.
        return parse_reference(stated, revision or str(adapter.config.get("revision") or "") or None, hub)
    suggestion = "MODEL"
    for store in remote_stores():
        if cached := store.cache(settings.home).model_in(stated):
            suggestion = store.scheme + cached
    message = f"{name} was trained on {stated}, which is not on this machine."
    raise StokerError(
        "model-not-found", message, f"Give --base {suggestion}, the Hub id or folder of that model."
    )


def _about_the_base(error: StokerError, adapter: AdapterFiles, base: str | None) -> StokerError:
    """Reword an error that was met while the base was read, so that it says so."""
    name = adapter.source.name
    error.details["base"] = base or adapter.config.get("base_model_name_or_path")
    if error.cause == "base-mismatch" or error.message.startswith((f"{name} ", f"{name}:")):
        return error
    message = error.message.replace("--revision", "--base-revision")
    error.message = f"The base of the adapter {name}: {message}"
    fix = error.fix.replace("--revision", "--base-revision")
    error.fix = re.sub(r"`serve prepare \S+`", lambda _: f"`serve prepare {adapter.source.reference}`", fix)
    if error.cause in ("model-not-found", "model-gated", "hub-unreachable"):
        error.fix += " Or give --base a copy of that model."
    return error
