"""A plan, or a refusal, for each model that is already on this machine. The Hub is not asked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.config import Settings
from launcher.errors import StokerError, during
from launcher.facts.gather import prepared_copies, with_lessons
from launcher.facts.inspect import for_another_model, inspect_model
from launcher.facts.sample_model import sample_facts
from launcher.models.model import Model
from launcher.planning.lessons import best_plan
from launcher.planning.plan import Plan
from launcher.stores.local_models import LocalModel, local_models


@dataclass(frozen=True)
class Entry:
    local: LocalModel
    model: Model | None  # None if its files cannot be read as one
    outcome: Plan | StokerError


def plan_local_models(settings: Settings) -> Iterator[Entry]:
    here = sample_facts(settings.with_flags(draft=None, draft_revision=None))
    if here.machine.is_profile:  # As in `serve plan`, it stands for a fresh machine.
        here = replace(here, environments=())
    prepared = prepared_copies(settings)
    for local in local_models():
        models: list[Model] = []
        its_own = for_another_model(settings, local.revision).with_flags(offline=True)
        try:
            with during("plan"):
                models = inspect_model(local.reference, its_own)
                facts = replace(here, models=tuple(models), prepared=prepared).with_flags(
                    revision=local.revision
                )
                plan = best_plan(facts if here.machine.is_profile else with_lessons(facts))
        except StokerError as refusal:
            yield Entry(local, models[0] if models else None, refusal)
        else:
            yield Entry(local, plan.model, plan)
