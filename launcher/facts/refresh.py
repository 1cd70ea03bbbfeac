"""Brings the facts up to date after a download."""

from dataclasses import replace

from launcher.facts.inspect import for_another_model, inspect_model
from launcher.models.model import Model
from launcher.planning.plan import Facts


def after_download(facts: Facts, model: Model, was_repaired: bool = False) -> Facts:
    """Mark a model as downloaded, and read it again if its files may show more than the plan saw."""
    is_draft = model is facts.draft
    origins = [replace(each, missing=(), damaged=(), download_bytes=0) for each in model.origins]
    origin = model.origin
    if model.weights.estimated or (was_repaired and model.weights.format != "gguf"):
        pinned = facts.settings.with_flags(revision=origin.commit, offline=True)
        if is_draft:
            pinned = for_another_model(pinned, origin.commit)
        if model.adapter:
            pinned = pinned.with_flags(base_revision=model.adapter.base.commit)
        model = inspect_model(origin.repo or origin.reference, pinned)[0]
    model = model.with_origins(*origins)
    if is_draft:
        return replace(facts, draft=model)
    if origin.repo == facts.models[0].origin.repo:
        return replace(facts, models=(model,))
    return replace(facts, published=((model,),))  # The original stays, in case no engine starts this copy.
