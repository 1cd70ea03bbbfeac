"""The models that a command is for, each with its own settings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.config import FORMS, ServerSettings, Settings, Tag, tagged
from launcher.config.settings import Layer
from launcher.credentials import refuse_credential_in
from launcher.errors import suggest, usage_error
from launcher.flags import flag_of
from launcher.report import Reporter

MOST_MODELS = 32
# Given for the whole command, these are for the models that it names, and not for those that come later.
FOR_NAMED_MODELS = (*tagged(Tag.ONE_MODEL), "pin", "task", "chat_template", "draft", "draft_revision")
EXAMPLE = 'In a settings file, write [[models]] and then model = "..." and its settings, for each model.'


@dataclass(frozen=True)
class ListedModel:
    model: str
    settings: Settings
    without_generation_options: Settings  # for an embedder or a reranker beside a model that generates
    is_alone: bool  # in the command, so that messages need not say which model they are about

    @property
    def name(self) -> str:
        return self.settings.name or self.model

    @property
    def has_generation_options(self) -> bool:
        without = self.without_generation_options
        if self.settings.model_fields_set != without.model_fields_set:
            return True
        return any(getattr(self.settings, key) != getattr(without, key) for key in tagged(Tag.GENERATION))

    def with_flags(self, **flags: object) -> "ListedModel":
        without = self.without_generation_options.with_flags(**flags)
        return replace(self, settings=self.settings.with_flags(**flags), without_generation_options=without)


def listed_models(
    named: Sequence[str] | None, settings: Settings, may_be_empty: bool = False
) -> list[ListedModel]:
    """The models that the command names, or else those of the settings. Each gets its [[models]] table."""
    entries = _tables(settings)
    if not named and settings.model:
        if entries:
            raise usage_error("The settings have both `model` and [[models]].", "Keep one of them.")
        named = [settings.model]
    if named:
        entries = [_entry_for(text, entries) for text in named]
    if not entries and not may_be_empty:
        fix = f"{FORMS} A settings file can name it too, as `model`."
        if settings.on_demand:
            fix += " `serve list` shows the plan of each model that --on-demand would find."
        raise usage_error("MODEL is missing.", fix)
    if len(entries) != 1:
        _check_shared(settings, len(entries))
    if settings.on_demand and settings.nodes > 1:
        raise usage_error("--nodes spreads one model, and --on-demand serves many.", "Give only one of them.")
    is_alone = len(entries) == 1 and not settings.on_demand
    listed = [_listed(entry, settings, is_alone) for entry in entries]
    require_distinct([each.name for each in listed])
    return listed


def added_model(model: str, settings: Settings, distrusts: bool = False) -> ListedModel:
    """A model that the server's command did not name. It has its [[models]] table, if there is one.

    If it `distrusts` the model, only that table can allow the model's own code.
    """
    ignoring = (*FOR_NAMED_MODELS, "trust_remote_code") if distrusts else FOR_NAMED_MODELS
    return _listed(_entry_for(model, _tables(settings)), settings, is_alone=False, ignoring=ignoring)


def _tables(settings: Settings) -> list[Layer]:
    entries = [Layer(f"entry {n} of [[models]]", table) for n, table in enumerate(settings.models, 1)]
    for entry in entries:
        _check_entry(entry)
    return entries


def _listed(entry: Layer, settings: Settings, is_alone: bool, ignoring: Sequence[str] = ()) -> ListedModel:
    model = str(entry.values["model"])
    own = settings.for_entry(entry, ignoring)
    for text in filter(None, (model, own.draft, own.base)):
        refuse_credential_in(text)
    without = settings.for_entry(entry, (*ignoring, *tagged(Tag.GENERATION)))
    return ListedModel(model, own, without, is_alone)


def without_attached(listed: list[ListedModel], reporter: Reporter) -> list[ListedModel]:
    """Of several models, those that Stoker starts. The others need no plan, no files and no memory."""
    ours = [each for each in listed if each.is_alone or not each.settings.attach]
    if not ours:
        raise usage_error("Every listed model is attached, so none is Stoker's to plan.", "Just serve them.")
    for each in listed:
        if each not in ours:
            reporter.fact("Note", f"{each.name} is left out: it is attached, so its engine runs already.")
        elif each.settings.attach:
            reporter.fact("Note", f"{each.name} is attached. This is for serving it without --attach.")
    return ours


def require_distinct(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count == 1:
            continue
        message = f"{count} models are called {name}, so requests could not tell them apart."
        raise usage_error(message, f"List it once, or give each a `name`. {EXAMPLE}")


def _entry_for(text: str, entries: Sequence[Layer]) -> Layer:
    for key in ("name", "model"):
        for entry in entries:
            if entry.values.get(key) == text:
                return entry
    return Layer("the command", {"model": text})


def _check_entry(entry: Layer) -> None:
    allowed = [key for key in Settings.model_fields if key not in ServerSettings.model_fields]
    for key in entry.values:
        if key in ServerSettings.model_fields:
            message = f"{key} is in {entry.where}, and it is a setting of the whole server."
            raise usage_error(message, "Move it above the first [[models]].")
        if key not in allowed:
            raise usage_error(f"Unknown key {key} in {entry.where}.", suggest(key, allowed))
    if "model" not in entry.values:
        raise usage_error(f"The key model is missing from {entry.where}.", EXAMPLE)


def _check_shared(settings: Settings, count: int) -> None:
    if count > MOST_MODELS:
        message = f"{count} models are listed, and one server takes at most {MOST_MODELS}."
        raise usage_error(message, "Divide them among several servers.")
    if settings.nodes > 1:
        raise usage_error("--nodes spreads one model, and several are listed.", "Serve that model alone.")
    for key in tagged(Tag.ONE_MODEL):
        if getattr(settings, key):
            given = "The arguments after `--` are" if key == "engine_args" else f"{flag_of(key)} is"
            raise usage_error(
                f"{given} for one model, and {count} are listed.", f"Give it as {key}. {EXAMPLE}"
            )
