"""Turns a function into a command whose flags come from the settings."""

import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer

from launcher.cli.output import PlainReporter, make_reporter, show, show_logged_warnings
from launcher.config import Settings, Tag, load_settings
from launcher.errors import usage_error
from launcher.flags import flag_of
from launcher.report import ModelReporter
from launcher.workspace import Workspace

if TYPE_CHECKING:
    from launcher.config.model_list import ListedModel
    from launcher.planning.plan import Facts

HEADINGS = (Tag.PLANNING, Tag.DEFAULTS, Tag.SERVING, Tag.DEADLINE)
OTHER_MODELS = ("draft", "base")
METAVARS = {"attach": "URL", "draft": "MODEL", "base": "MODEL", "hub": "NAME", "max_memory": "SIZE"}
METAVARS |= {"state_memory": "SIZE", "state_folder": "FOLDER", "state_folder_size": "SIZE"}
METAVARS_BY_TYPE = {tuple: "LIST", float: "SECONDS", Path: "FILE", int: "N"}

ModelsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL...",
        help="A Hub id or URL, a folder, a GGUF file, or a name after modelscope://, s3://, gs://, az://, "
        "ollama:// or lmstudio://. A model on this machine needs no owner: qwen3:8b. Several share one port.",
        show_default=False,
    ),
]


@dataclass
class Invocation:
    """What main() knows before the command line is parsed, and needs again if a command fails."""

    arguments: Sequence[str]
    after_dashes: Sequence[str]
    wants_json: bool
    reporter: PlainReporter = field(default_factory=lambda: make_reporter("text"))
    has_answered: bool = False

    @property
    def ours(self) -> Sequence[str]:
        """The arguments up to the engine's, with the two dashes."""
        return self.arguments[: len(self.arguments) - len(self.after_dashes)]

    def without(self, *switches: str) -> list[str]:
        """The arguments, less these switches of ours. The engine's are left alone."""
        return [*(word for word in self.ours if word not in switches), *self.after_dashes]


@dataclass(frozen=True)
class Session(Workspace):
    reporter: PlainReporter
    invocation: Invocation

    def for_model(self, model: "ListedModel") -> Workspace:
        """The workspace of one model. If there are several, each message says which it is about."""
        short_name = model.name.rstrip("/").rpartition("/")[2]
        prefix = "" if model.is_alone else f"{short_name}: "
        return Workspace(model.settings, ModelReporter(self.reporter, prefix))

    def whole_name(self, model: str) -> str:
        """The whole name of the model on this machine that `model` is short for, or else `model` itself."""
        settings = self.settings
        in_tables = [table.get(key) for table in settings.models for key in ("name", "model")]
        if "/" in model or settings.attach or model in in_tables:
            return model

        from launcher.stores.short_names import find_on_this_machine, is_short

        found = find_on_this_machine(model, settings) if is_short(model) else None
        if not found or found.text == model:
            return model
        if found.revision and not settings.revision:
            message = f"{model} is {found.text}, of which this machine has only revision {found.revision}."
            raise usage_error(message, f"Give {found.text} --revision {found.revision}")
        self.reporter.fact("Name", f"{model} is {found.text}, which is on this machine")
        return found.text

    def describe_shared_machine(self, gathered: Sequence["Facts"]) -> None:
        """Show the whole machine, if several models will each know only their share of it."""
        if len(gathered) > 1:
            machine = gathered[0].machine
            self.reporter.fact("Machine", machine.describe())
            for problem in machine.unusable:
                self.reporter.warn(f"{problem.message} {problem.fix}")

    def answer(
        self, document: dict[str, Any], for_people: Callable[[], None], one_line: bool = False
    ) -> None:
        if self.invocation.wants_json:
            show(json.dumps({"ok": True, **document}, indent=None if one_line else 2))
        else:
            for_people()
        self.invocation.has_answered = True


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The function takes a Session, then its own arguments. A `ModelsArgument` arrives with whole names."""

    names = tuple(dict.fromkeys([*names, "log_format"]))

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def command(
            ctx: typer.Context, config: Path | None, verbose: bool, as_json: bool, **given: Any
        ) -> None:
            invocation: Invocation = ctx.obj
            flags = {name: given.pop(name) for name in names}
            flags["engine_args"] = tuple(invocation.after_dashes) or None
            settings = load_settings(flags, config)
            invocation.reporter = make_reporter(settings.log_format, verbose)
            show_logged_warnings(invocation.reporter)
            session = Session(settings, invocation.reporter, invocation)
            if function.__name__ == "run" and given["detach"]:  # The detached process looks the names up.
                return function(session, **given)
            for parameter in own:
                if parameter.annotation is ModelsArgument and given[parameter.name]:
                    given[parameter.name] = list(map(session.whole_name, given[parameter.name]))
            others = {name: session.whole_name(flags[name]) for name in OTHER_MODELS if flags.get(name)}
            if others:
                session = replace(session, settings=load_settings(flags | others, config))
            return function(session, **given)

        own = list(inspect.signature(function).parameters.values())[1:]
        parameters = [_keyword("ctx", typer.Context, inspect.Parameter.empty)]
        parameters += [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own]
        parameters += [*_common_options(), *map(_option, names)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _option(name: str) -> inspect.Parameter:
    """The value stays text, and None when it is not given: the settings check it and supply the default."""
    setting = Settings.model_fields[name]
    is_switch = setting.annotation is bool
    metavar = METAVARS.get(name) or _metavar(setting.annotation) or "TEXT"
    if metavar == "SECONDS" and Tag.DEFAULTS in setting.metadata:
        metavar = "X"
    option = typer.Option(
        flag_of(name),
        help=setting.description,
        metavar=None if is_switch else metavar,
        show_default=str(setting.default) if setting.default else False,
        rich_help_panel=next((tag.value for tag in HEADINGS if tag in setting.metadata), None),
    )
    return _keyword(name, Annotated[(bool if is_switch else str) | None, option], None)


def _metavar(annotation: Any) -> str | None:
    """Looks inside a type such as `int | None`."""
    for kind, word in METAVARS_BY_TYPE.items():
        if kind in (annotation, get_origin(annotation)):
            return word
    return next(filter(None, map(_metavar, get_args(annotation))), None)


def _common_options() -> Iterable[inspect.Parameter]:
    yield _keyword("as_json", Annotated[bool, typer.Option("--json", help="Print one JSON document.")], False)
    verbose = typer.Option("--verbose", "-v", help="Show a plan's details, and the engine's own output.")
    yield _keyword("verbose", Annotated[bool, verbose], False)
    config = typer.Option("--config", metavar="FILE", help="Read settings from this TOML file.")
    yield _keyword("config", Annotated[Path | None, config], None)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
