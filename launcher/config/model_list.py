"""The models that a command is for, each with its own settings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config import FORMS, OF_A_MODEL, Settings
from launcher.errors import suggest, usage_error
from launcher.flags import flag_of
from launcher.report import Reporter

MOST_MODELS = 32
# When these are given for several models at once, the first mean nothing, and the second are for the
# models that generate: an embedder beside them has a context and a size of its own.
OF_ONE_MODEL = ("name", "revision", "base", "base_revision", "attach", "engine_args")
OF_GENERATORS = """
    context concurrency cache_tokens cache_bits quantize chat_template draft draft_revision
""".split()
EXAMPLE = 'In a settings file, write [[models]] and then model = "..." and its settings, for each model.'


@dataclass(frozen=True)
class ListedModel:
    model: str
    settings: Settings
    beside_a_generator: Settings  # in place of `settings`, if this model does not generate and another does

    @property
    def name(self) -> str:
        return self.settings.name or self.model

    def changed(self, **values: object) -> "ListedModel":
        return ListedModel(
            self.model, self.settings.changed(**values), self.beside_a_generator.changed(**values)
        )

    @property
    def has_generator_settings(self) -> bool:
        return self.settings.model_fields_set != self.beside_a_generator.model_fields_set or any(
            getattr(self.settings, key) != getattr(self.beside_a_generator, key) for key in OF_GENERATORS
        )


def listed_models(named: Sequence[str] | None, settings: Settings) -> list[ListedModel]:
    """The command's models win over those of the settings, and take their tables from there."""
    tables = {f"entry {number} of [[models]]": table for number, table in enumerate(settings.models, 1)}
    for where, table in tables.items():
        _check_table(table, where)
    if not named and settings.model and tables:
        raise usage_error("The settings have both `model` and [[models]].", "Keep one of them.")
    if named := named or ([settings.model] if settings.model else []):
        chosen = [_table_for(text, tables) for text in named]
    else:
        chosen = list(tables.items())
    if not chosen:
        raise usage_error("MODEL is missing.", f"{FORMS} A settings file can name it too, as `model`.")
    if len(chosen) > 1:
        _check_shared(settings, len(chosen))
    listed = [
        ListedModel(
            str(table["model"]),
            settings.with_own(table, where),
            settings.with_own(table, where, without=OF_GENERATORS),
        )
        for where, table in chosen
    ]
    require_distinct([each.name for each in listed])
    return listed


def without_attached(listed: list[ListedModel], reporter: Reporter) -> list[ListedModel]:
    """Of several models, those that Stoker starts. The others need no plan, no files and no share."""
    if len(listed) == 1:
        return listed
    if not (ours := [each for each in listed if not each.settings.attach]):
        raise usage_error("Every listed model is attached, so none is Stoker's to plan.", "Just serve them.")
    for each in listed:
        if each.settings.attach:
            reporter.fact("Note", f"{each.name} is left out: it is attached, so its engine runs already.")
    return ours


def require_distinct(names: Sequence[str]) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        message = f"{count} models are called {name}, so requests could not tell them apart."
        raise usage_error(message, f"List it once, or give each a `name`. {EXAMPLE}")


def _table_for(text: str, tables: Mapping[str, Mapping[str, Any]]) -> tuple[str, Mapping[str, Any]]:
    for key in ("name", "model"):
        for where, table in tables.items():
            if table.get(key) == text:
                return where, table
    return "the command", {"model": text}


def _check_table(table: Mapping[str, Any], where: str) -> None:
    for key in table:
        if key not in Settings.model_fields:
            raise usage_error(f"Unknown key {key} in {where}.", suggest(key, OF_A_MODEL))
        if key not in OF_A_MODEL:
            message = f"{key} is in {where}, and it is a setting of the whole server."
            raise usage_error(message, "Move it above the first [[models]].")
    if "model" not in table:
        raise usage_error(f"The key model is missing from {where}.", EXAMPLE)


def _check_shared(settings: Settings, count: int) -> None:
    if count > MOST_MODELS:
        message = f"{count} models are listed, and one server takes at most {MOST_MODELS}."
        raise usage_error(message, "Divide them among several servers.")
    if settings.nodes > 1:
        raise usage_error("--nodes spreads one model, and several are listed.", "Serve that model alone.")
    for key in OF_ONE_MODEL:
        if getattr(settings, key):
            given = "The arguments after `--` are" if key == "engine_args" else f"{flag_of(key)} is"
            raise usage_error(
                f"{given} for one model, and {count} are listed.", f"Give it as {key}. {EXAMPLE}"
            )
