"""Brings the facts up to date after a download."""

from dataclasses import replace

from launcher.config import Settings
from launcher.facts.read_model import for_another_model, inspect_model
from launcher.models.model import Model
from launcher.planning.plan import Facts


def after_download(facts: Facts, model: Model, was_repaired: bool = False) -> Facts:
    """Mark a model as downloaded, and read it again if its files may show more than the plan saw."""
    is_draft = model is facts.draft
    origins = [replace(each, missing=(), damaged=(), download_bytes=0) for each in model.origins]
    if model.weights.estimated or (was_repaired and model.weights.format != "gguf"):
        model = _read_from_disk(model, for_another_model(facts.settings) if is_draft else facts.settings)
    model = model.with_origins(*origins)
    if is_draft:
        return replace(facts, draft=model)
    if model.origin.location == facts.models[0].origin.location:
        return replace(facts, models=(model,))
    return replace(facts, published=((model,),))  # The original stays, in case no engine starts this copy.


def _read_from_disk(model: Model, settings: Settings) -> Model:
    """Read the very revisions that were downloaded."""
    origin = model.origin
    base_revision = model.adapter and model.adapter.base.revision
    pinned = settings.with_flags(offline=True, revision=origin.revision, base_revision=base_revision)
    return inspect_model(origin.snapshot.address if origin.snapshot else origin.reference, pinned)[0]
