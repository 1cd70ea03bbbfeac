"""Reads a model that is served on demand, with those of the server's settings that suit it."""

from launcher.config import Settings
from launcher.config.model_list import ListedModel
from launcher.facts.gather import gather_facts
from launcher.models.model import Model
from launcher.planning.plan import Facts


def gather_with_own_settings(listed: ListedModel) -> Facts:
    """Only the model's files show whether it generates, and how long its context can be."""
    facts = gather_facts(listed.model, listed.without_generation_options, to_run=True)
    model = facts.models[0]
    if model.task != "generate" or not listed.has_generation_options:
        return facts
    return gather_facts(listed.model, _within_its_context(listed, model), to_run=True)


def _within_its_context(listed: ListedModel, model: Model) -> Settings:
    """A --context that is given for all models is no reason to refuse one whose own is shorter."""
    settings = listed.settings
    is_its_own = listed.without_generation_options.context is not None
    if settings.context and settings.context > model.shape.context and not is_its_own:
        return settings.with_flags(context=model.shape.context)
    return settings
