"""The facts for each model that is already on this machine. It needs no network."""

from collections.abc import Iterator
from dataclasses import replace

from launcher.config import Settings
from launcher.errors import StokerError, during
from launcher.facts.calibrations import with_lessons
from launcher.facts.gather import prepared_copies
from launcher.facts.read_model import ReadOptions, read_model
from launcher.facts.sample_model import sample_facts
from launcher.planning.plan import Facts
from launcher.stores.model_store import Reference
from launcher.stores.table import STORES, parse_reference


def facts_of_local_models(settings: Settings) -> Iterator[tuple[Reference, Facts | StokerError]]:
    """Each model with its facts, or with the reason why its files cannot be read."""
    here = sample_facts(settings.with_flags(draft=None, draft_revision=None))
    here = replace(here, prepared=prepared_copies(settings))
    for store in sorted(STORES, key=lambda store: store.name):
        for listed in store.list_models(settings.home):
            try:
                yield listed, _facts_of(listed, here)
            except StokerError as refusal:
                yield listed, refusal


@during("plan")
def _facts_of(listed: Reference, here: Facts) -> Facts:
    options = ReadOptions(here.settings.home, offline=True, force=here.settings.force)
    models = read_model(parse_reference(listed.text, listed.revision), options)
    facts = replace(here, models=tuple(models)).with_flags(revision=listed.revision)
    if facts.machine.is_profile:  # As in `serve plan`, it stands for a fresh machine.
        return replace(facts, environments=())
    return with_lessons(facts)
