"""The settings of one command, from its flags, the STOKER_* variables and a TOML file."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_config_path
from pydantic import PrivateAttr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from launcher.config.records import ModelSettings, Policy, ServerSettings, Tag
from launcher.errors import usage_error
from launcher.files import read_toml, require_format
from launcher.validation import explain_invalid

FORMAT = 1
FROM_LEADER_WORKER_SET = {"node_rank": "LWS_WORKER_INDEX", "leader": "LWS_LEADER_ADDRESS"}


class Layer(NamedTuple):
    where: str  # for messages, such as "the STOKER_* variables"
    values: Mapping[str, Any]


class Settings(ServerSettings, Policy, ModelSettings):
    """What the user asked for. Nothing changes it: a failed start adds to the planner's `Constraints`."""

    _layers: Sequence[Layer] = PrivateAttr(())  # weakest first; the last two are the variables and the flags
    _before_flags: "Settings | None" = PrivateAttr(None)
    _file: Path | None = PrivateAttr(None)  # given by --config

    @property
    def file_in_use(self) -> Path | None:
        """The settings file, whether --config names it or not."""
        return self._file or _default_file()

    @property
    def has_engine_args_as_flags(self) -> bool:
        """Whether they were given after `--`, and not by a variable or the settings file."""
        return self.engine_args != self._inherited.engine_args

    @property
    def waits_for_a_request(self) -> bool:
        """Whether the model is loaded on demand, and not at the start."""
        return self.on_demand and not (self.pin or self.attach)

    @property
    def fixes_precision(self) -> bool:
        """Whether the user has ruled out other bits for the sake of speed or a smaller download."""
        return bool(self.strict or self.quantize or self.dtype)

    @property
    def _inherited(self) -> "Settings":
        return self._before_flags or Settings.model_construct()

    def flags(self) -> dict[str, Any]:
        """The flags that lead to these settings, on top of the user's variables and settings file."""
        inherited = self._inherited
        given = {
            name: getattr(self, name) for name in FLAGS if getattr(self, name) != getattr(inherited, name)
        }
        if self.asked_concurrency != inherited.asked_concurrency:
            given["concurrency"] = self.concurrency
        return given | {"config": self._file}

    def given_flags(self, *names: str) -> dict[str, Any]:
        """Those of these flags that are on the command line, as JSON values that `with_flags` takes."""
        given = self._layers[-1].values
        values = {name: given[name] for name in names if name in given}
        return values | {
            name: str(getattr(self, name)) for name in values if isinstance(getattr(self, name), Path)
        }

    def with_flags(self, **flags: object) -> "Settings":
        """The settings of the same command with these flags, to ask what that command would do."""
        checked = Settings.model_validate(flags)
        return self.model_copy(update={name: getattr(checked, name) for name in flags})

    def without_flags(self, *names: str) -> "Settings":
        """The settings of the same command without these flags."""
        inherited = self._inherited
        settings = self.model_copy(update={name: getattr(inherited, name) for name in names})
        settings.model_fields_set.difference_update(set(names) - inherited.model_fields_set)
        return settings

    def for_entry(self, entry: Layer, ignoring: Collection[str] = ()) -> "Settings":
        """The settings of one of the [[models]]. Its table wins over the file, but not over the rest."""
        *below, variables, flags = (
            Layer(where, {name: value for name, value in values.items() if name not in ignoring})
            for where, values in self._layers
        )
        return _from_layers([*below, entry, variables, flags], self._file)


class _Variables(Settings, BaseSettings):
    model_config = {"env_prefix": "STOKER_", "env_ignore_empty": True}


def tagged(*tags: Tag) -> tuple[str, ...]:
    """The names of the settings that have each tag."""
    fields = Settings.model_fields
    return tuple(name for tag in tags for name, field in fields.items() if tag in field.metadata)


FLAGS = (*tagged(Tag.PLANNING, Tag.DEFAULTS, Tag.SERVING, Tag.DEADLINE), "log_format")


def load_settings(flags: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Flags win over STOKER_* variables, which win over the settings file."""
    path = file or _default_file()
    of_the_pod = {key: os.environ[name] for key, name in FROM_LEADER_WORKER_SET.items() if name in os.environ}
    layers = [
        Layer("the LWS_* variables", of_the_pod),
        Layer(f"the settings file {path}", _read_file(path) if path else {}),
        Layer("the STOKER_* variables", _read_variables()),
        Layer("the options", {key: value for key, value in flags.items() if value is not None}),
    ]
    return _from_layers(layers, file)


def _from_layers(layers: Sequence[Layer], file: Path | None) -> Settings:
    """Each layer is validated in turn, so that an error says where the value came from."""
    merged: dict[str, Any] = {}
    results = []
    for layer in layers:
        merged |= layer.values
        try:
            results.append(Settings(**merged))
        except ValidationError as error:
            raise explain_invalid(error, layer.where, Settings.model_fields) from error
    *_, before_flags, settings = results
    settings._layers = layers
    settings._before_flags = before_flags
    settings._file = file
    _refuse_contradictions(settings)
    return settings


def _refuse_contradictions(settings: Settings) -> None:
    if settings.nodes > 1 and (settings.node_rank or 0) >= settings.nodes:
        message = f"--node-rank is {settings.node_rank}, of {settings.nodes} nodes."
        raise usage_error(message, "Ranks count from 0.")
    context = settings.context
    if context and settings.cache_tokens and settings.cache_tokens < context:
        message = f"--cache-tokens {settings.cache_tokens} cannot hold one request of --context {context}."
        raise usage_error(message, f"Give --cache-tokens {context} or more, or a shorter --context.")
    if settings.draft and settings.no_speculation:
        raise usage_error("--draft asks for speculation, and --no-speculation forbids it.", "Give only one.")
    if settings.draft_revision and not settings.draft:
        raise usage_error("--draft-revision is given, and no draft.", "Give --draft too, or neither.")


def is_service_link(value: object) -> bool:
    """Kubernetes sets NAME_PORT=tcp://... in every pod for each Service called NAME."""
    return isinstance(value, str) and value.startswith(("tcp://", "udp://", "sctp://"))


def _default_file() -> Path | None:
    if named := os.environ.get("STOKER_CONFIG"):
        return Path(named)
    path = user_config_path("stoker") / "settings.toml"
    return path if os.path.exists(path) else None


def _read_file(path: Path) -> dict[str, Any]:
    table = read_toml(path, "settings file")
    require_format(table.pop("format", FORMAT), FORMAT, path)
    return table


def _read_variables() -> dict[str, Any]:
    try:
        values = EnvSettingsSource(_Variables)()
    except ValueError as error:
        raise usage_error(f"A STOKER_* variable is not valid: {error}.", "Write lists as JSON.") from error
    return {key: value for key, value in values.items() if not is_service_link(value)}
