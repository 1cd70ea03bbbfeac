"""A plan, or a refusal, for each model that is already on this machine. It needs no network."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.config import Settings
from launcher.errors import StokerError, during
from launcher.facts.gather import prepared_copies, with_lessons
from launcher.facts.read_model import ReadOptions, read_model
from launcher.facts.sample_model import sample_facts
from launcher.models.model import Model
from launcher.planning.lessons import best_plan
from launcher.planning.plan import Facts, Plan
from launcher.stores.model_store import Reference
from launcher.stores.table import STORES, parse_reference


@dataclass(frozen=True)
class LocalModel:
    reference: Reference
    model: Model | None  # None if its files cannot be read as one
    outcome: Plan | StokerError


def plan_local_models(settings: Settings) -> Iterator[LocalModel]:
    here = sample_facts(settings.with_flags(draft=None, draft_revision=None))
    here = replace(here, prepared=prepared_copies(settings))
    if here.machine.is_profile:  # As in `serve plan`, it stands for a fresh machine.
        here = replace(here, environments=())
    options = ReadOptions(settings.home, offline=True, force=settings.force)
    for store in sorted(STORES, key=lambda store: store.name):
        for listed in store.list_models(settings.home):
            yield _plan(listed, here.with_flags(revision=listed.revision), options)


def _plan(listed: Reference, here: Facts, options: ReadOptions) -> LocalModel:
    models: list[Model] = []
    try:
        with during("plan"):
            models = read_model(parse_reference(listed.text, listed.revision), options)
            facts = replace(here, models=tuple(models))
            plan = best_plan(facts if here.machine.is_profile else with_lessons(facts))
    except StokerError as refusal:
        return LocalModel(listed, models[0] if models else None, refusal)
    return LocalModel(listed, plan.model, plan)
