"""Gathers the facts that planning starts from, and brings them up to date later."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points

from launcher.backend import Backend, Environment
from launcher.backend.python.discovery import find_environments
from launcher.config import Settings
from launcher.config.model_list import ListedModel
from launcher.errors import StokerError, during
from launcher.facts.calibrations import with_calibrations
from launcher.facts.draft import inspect_draft
from launcher.facts.learned import with_learned
from launcher.facts.published_copies import find_quantizations, recall_replacement
from launcher.facts.read_model import for_another_model, inspect_model
from launcher.hardware.detect import detect
from launcher.hardware.machine import Machine
from launcher.hardware.profiles import load_profile
from launcher.models.model import Model
from launcher.models.model_files import identity_of
from launcher.planning import published
from launcher.planning.fit import shares
from launcher.planning.plan import Facts, Rejection
from launcher.process.probe import in_background
from launcher.stores.model_store import ModelStore, Reference
from launcher.stores.remote_store import RemoteStore
from launcher.stores.table import HUBS, parse_reference

ENTRY_POINT_GROUP = "stoker.backends"


def gather_facts(model: str, settings: Settings, *, to_run: bool) -> Facts:
    """Gather the facts for one model. A profile stands for a fresh machine, unless it is `to_run` here."""
    store = parse_reference(model, hub=settings.hub).store
    finding_machine = in_background(partial(find_machine, settings, store))
    backends, broken = load_backends()
    models, replaces = _inspect(model, settings)
    draft = inspect_draft(settings.draft, models[0], settings) if settings.draft else None
    machine = finding_machine.result()
    is_here = to_run or not machine.is_profile or settings.engine_python is not None
    installed = find_installed(backends, machine, settings, models) if is_here else ()
    facts = Facts(
        tuple(models),
        machine,
        settings,
        backends,
        installed,
        broken_backends=broken,
        prepared=prepared_copies(settings),
        replaces=replaces,
        draft=draft,
    )
    facts = with_learned(with_calibrations(facts)) if is_here else facts
    if replaces or not published.could_help(facts):
        return facts
    facts = replace(facts, published=find_quantizations(models[0], settings))
    return with_learned(with_calibrations(facts)) if is_here else facts


def gather_each(listed: Sequence[ListedModel], *, to_run: bool) -> list[Facts]:
    on_demand = {
        index: in_background(partial(gather_with_own_settings, each, to_run=to_run))
        for index, each in enumerate(listed)
        if each.settings.waits_for_a_request
    }
    at_the_start = [each for each in listed if not each.settings.waits_for_a_request]
    others = iter(_gather_together(at_the_start, to_run))
    return [on_demand[index].result() if index in on_demand else next(others) for index in range(len(listed))]


def gather_with_own_settings(listed: ListedModel, *, to_run: bool = True) -> Facts:
    """Read a model that is served on demand, with those of the server's settings that suit it.

    Only the model's files show whether it generates, and how long its context can be.
    """
    facts = gather_facts(listed.model, listed.without_generation_options, to_run=to_run)
    model = facts.models[0]
    if model.task != "generate" or not listed.has_generation_options:
        return facts
    return gather_facts(listed.model, _within_its_context(listed, model), to_run=to_run)


def _within_its_context(listed: ListedModel, model: Model) -> Settings:
    """A --context that is given for all models is no reason to refuse one whose own is shorter."""
    settings = listed.settings
    is_its_own = listed.without_generation_options.context is not None
    if settings.context and settings.context > model.shape.context and not is_its_own:
        return settings.with_flags(context=model.shape.context)
    return settings


def _gather_together(listed: Sequence[ListedModel], to_run: bool) -> list[Facts]:
    if len(listed) <= 1:
        return [gather_facts(each.model, each.settings, to_run=to_run) for each in listed]

    gather = partial(gather_facts, to_run=to_run)

    def for_any_task(each: ListedModel) -> Facts:
        try:
            return gather(each.model, each.without_generation_options)
        except StokerError as error:
            if error.cause != "tokenizer-broken" or not each.settings.chat_template:
                raise
        return gather(each.model, each.settings)  # The given template takes the place of a broken one.

    # A model's task decides which settings are for it, and is known only once its files are read.
    first = [future.result() for future in [in_background(partial(for_any_task, each)) for each in listed]]
    generates = [facts.models[0].task == "generate" for facts in first]
    again = {
        index: in_background(partial(gather, each.model, each.settings))
        for index, each in enumerate(listed)
        if (generates[index] or not any(generates)) and each.has_generation_options
    }
    return [again[index].result() if index in again else facts for index, facts in enumerate(first)]


@during("plan")
def facts_of_local_model(listed: Reference, here: Facts) -> Facts:
    """The facts for a model that is already on the machine that `here` describes. It needs no network."""
    models = inspect_model(
        listed.text, for_another_model(here.settings, listed.revision).with_flags(offline=True)
    )
    facts = replace(here, models=tuple(models)).with_flags(revision=listed.revision)
    if facts.machine.is_profile:  # As in `serve plan`, it stands for a fresh machine.
        return replace(facts, environments=())
    return with_learned(with_calibrations(facts))


def refresh_facts(facts: Facts) -> Facts:
    """Read again what may have changed before a restart: free memory, and the files of a local model."""
    settings = facts.settings
    facts = replace(facts, machine=shares.limited(find_machine(settings), facts.share))
    if any(_has_changed(model) for model in facts.models):
        facts = replace(facts, models=tuple(inspect_model(facts.models[0].origin.reference, settings)))
    if settings.draft and facts.draft and _has_changed(facts.draft):
        facts = replace(facts, draft=inspect_draft(settings.draft, facts.models[0], settings))
    return with_calibrations(facts)


def after_download(facts: Facts, model: Model, was_repaired: bool = False) -> Facts:
    """Mark a model as downloaded, and read it again if its files may show more than the plan saw."""
    is_draft = model is facts.draft
    origins = [replace(each, missing=(), damaged=(), download_bytes=0) for each in model.origins]
    if model.weights.estimated or (was_repaired and model.weights.format != "gguf"):
        model = _read_from_disk(model, for_another_model(facts.settings) if is_draft else facts.settings)
    model = model.with_origins(*origins)
    if is_draft:
        return replace(facts, draft=model)
    if model.drafts_by:
        copies = tuple(_with_drafter(models, model) for models in facts.published)
        return replace(facts, models=_with_drafter(facts.models, model), published=copies)
    if model.origin.location == facts.models[0].origin.location:
        return replace(facts, models=(model,))
    return replace(facts, published=((model,),))  # The original stays, in case no engine starts this copy.


def _with_drafter(models: tuple[Model, ...], drafter: Model) -> tuple[Model, ...]:
    """The models, with `drafter` in the place of an earlier description of the same files."""
    return tuple(
        replace(model, drafter=drafter)
        if model.drafter and model.drafter.origin.identity == drafter.origin.identity
        else model
        for model in models
    )


def _read_from_disk(model: Model, settings: Settings) -> Model:
    """Read the very revisions that were downloaded."""
    origin = model.origin
    base_revision = model.adapter and model.adapter.base.revision
    pinned = settings.with_flags(offline=True, revision=origin.revision, base_revision=base_revision)
    reference = origin.snapshot.address if origin.snapshot else origin.reference
    return inspect_model(reference, pinned, as_draft=bool(model.drafts_by))[0]


def _has_changed(model: Model) -> bool:
    origin = model.origin
    if origin.snapshot or model.adapter:  # Downloads are verified, and an adapter is served as a copy.
        return False
    try:
        return identity_of(origin.folder, origin.files.values()) != origin.identity
    except OSError:
        return False  # The start says which file has gone.


def _inspect(model: str, settings: Settings) -> tuple[list[Model], str | None]:
    """Read the model. If its store is out of reach, a quantisation that once replaced it stands in.

    The second value is then the name of the model that was asked for.
    """
    try:
        return inspect_model(model, settings), None
    except StokerError as error:
        if error.cause != "hub-unreachable" or not published.may_replace(settings):
            raise
        asked = parse_reference(model, hub=settings.hub)
        known = recall_replacement(settings.home, asked.address)
        if not known:
            raise
        copies = inspect_model(known, settings.with_flags(offline=True))
        if not published.is_trusted(copies[0], asked.name, settings):  # It may have been, at that time.
            raise
        return copies, asked.name


def prepared_copies(settings: Settings) -> frozenset[str]:
    return frozenset(folder.name for folder in settings.home.glob("prepared/*"))


def find_machine(settings: Settings, store: ModelStore | None = None) -> Machine:
    """Describe the machine, with the free space where the downloads from `store` go."""
    if settings.profile:
        return load_profile(settings.profile)
    remote = store if isinstance(store, RemoteStore) else HUBS[settings.hub]
    return detect(settings.home, remote.cache(settings.home).root)


def find_installed(
    backends: tuple[Backend, ...], machine: Machine, settings: Settings, models: Sequence[Model] = ()
) -> tuple[Environment, ...]:
    discovered = (
        backend.examine(found, models)
        for backend in backends
        for found in backend.discover(machine, settings)
    )
    return (*find_environments(settings), *discovered)


def load_backends() -> tuple[tuple[Backend, ...], tuple[Rejection, ...]]:
    backends, broken = [], []
    for entry in {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}.values():
        try:
            backends.append(entry.load()())
        except Exception as error:  # Somebody else's plug-in must not break the other engines.
            why = f"The plug-in {entry.name} could not be loaded: {error!r}."
            broken.append(Rejection(entry.name, "dependency-conflict", why, "Upgrade or remove the plug-in."))
    return tuple(sorted(backends, key=lambda backend: (-backend.speed, backend.name))), tuple(broken)
