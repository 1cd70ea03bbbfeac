"""The facts for each model that is already on this machine. It needs no network."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher.errors import during
from launcher.facts.calibrations import with_lessons
from launcher.facts.read_model import for_another_model, inspect_model
from launcher.planning.plan import Facts
from launcher.stores.model_store import Reference
from launcher.stores.table import STORES


def list_local_models(home: Path) -> Iterator[Reference]:
    for store in sorted(STORES, key=lambda store: store.name):
        yield from store.list_models(home)


@during("plan")
def facts_of_local_model(listed: Reference, here: Facts) -> Facts:
    """Put this model in the place of the one in `here`, which describes the machine."""
    models = inspect_model(
        listed.text, for_another_model(here.settings, listed.revision).with_flags(offline=True)
    )
    facts = replace(here, models=tuple(models)).with_flags(revision=listed.revision)
    if facts.machine.is_profile:  # As in `serve plan`, it stands for a fresh machine.
        return replace(facts, environments=())
    return with_lessons(facts)
