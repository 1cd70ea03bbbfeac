"""Brings the facts up to date after a download."""

from dataclasses import replace

from launcher.config import Settings
from launcher.facts.read_model import ReadOptions, read_model
from launcher.models.model import Model
from launcher.planning.plan import Facts
from launcher.stores.table import parse_reference


def after_download(facts: Facts, model: Model, was_repaired: bool = False) -> Facts:
    """Mark a model as downloaded, and read it again if its files may show more than the plan saw."""
    is_draft = model is facts.draft
    origins = [replace(each, missing=(), damaged=(), download_bytes=0) for each in model.origins]
    if model.weights.estimated or (was_repaired and model.weights.format != "gguf"):
        model = _read_from_disk(model, facts.settings, is_draft)
    model = model.with_origins(*origins)
    if is_draft:
        return replace(facts, draft=model)
    if model.origin.location == facts.models[0].origin.location:
        return replace(facts, models=(model,))
    return replace(facts, published=((model,),))  # The original stays, in case no engine starts this copy.


def _read_from_disk(model: Model, settings: Settings, is_draft: bool) -> Model:
    """Read the very revisions that were downloaded."""
    options = (
        ReadOptions(settings.home, force=settings.force) if is_draft else ReadOptions.from_settings(settings)
    )
    if model.adapter:
        options = replace(options, base_revision=model.adapter.base.revision)
    origin = model.origin
    text = origin.snapshot.address if origin.snapshot else origin.reference
    return read_model(parse_reference(text, origin.revision), replace(options, offline=True))[0]
