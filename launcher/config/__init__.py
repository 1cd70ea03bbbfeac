"""Every setting, once: its flag, its STOKER_* variable and its key in a TOML file all come from here."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from platformdirs import user_cache_path, user_config_path
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode

from launcher.errors import usage_error
from launcher.files import read_toml, read_user_text, require_format
from launcher.validation import explain_invalid

Dtype = Literal["bfloat16", "float16", "float32"]
Task = Literal["generate", "embed", "rerank"]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

FORMAT = 1
FORMS = "Give a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, its URL, a model's folder or a GGUF file."
ABOVE_THE_FILE = 2  # layers: the variables and the flags
LAUNCHD_VARIABLE = "STOKER_UNDER_LAUNCHD"
FROM_LEADER_WORKER_SET = {"node_rank": "LWS_WORKER_INDEX", "leader": "LWS_LEADER_ADDRESS"}
DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "auto": None}
DTYPE_ALIASES |= {"float": "float32"}
# The settings that have flags, grouped as --help shows them. Every command also has --log-format.
PLANNING = """
    backend dtype context concurrency cache_tokens quantize cache_bits devices revision name trust_remote_code
    draft draft_revision no_speculation strict force no_install from_source offline engine_python image nodes
    profile task base base_revision chat_template
""".split()
SERVING = """
    host port api_key_file no_auth allow_origin allow_image_urls log_prompts idle_unload attach
    node_rank leader
""".split()
DEADLINES = ["lock_timeout", "stall_timeout", "start_timeout", "drain_timeout"]
# What one of the [[models]] may set for itself. The rest is about the machine or the port.
OF_A_MODEL = [name for name in PLANNING if name not in ("profile", "nodes")]
OF_A_MODEL += "model engine_args idle_unload attach stall_timeout start_timeout".split()


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    model: str | None = Field(None, description="The model, if the command names none.")
    models: tuple[dict[str, Any], ...] = Field(
        (),
        description="Several models: a `[[models]]` table for each, with its `model` and its own settings.",
    )
    backend: str | None = Field(None, description="Use this engine, or refuse.")
    dtype: Dtype | None = Field(None, description="bfloat16, float16 or float32.")
    context: int | None = Field(
        None, ge=16, description="Tokens in one request. Default: the model's, at most 32768."
    )
    concurrency: int = Field(
        8, ge=1, le=1024, description="Requests that generate at once. A large GPU gets more by default."
    )
    cache_tokens: int | None = Field(
        None,
        ge=16,
        le=2**31,
        description="Tokens in the cache that requests share. Default: concurrency x context, if that fits.",
    )
    quantize: Literal["8bit", "6bit", "5bit", "4bit", "none"] | None = Field(
        None, description="8bit, 6bit, 5bit, 4bit or none. Default: only when the model would not fit."
    )
    cache_bits: int | None = Field(
        None, description="8 or 16, for the KV cache. Default: 8 only when the model would not fit."
    )
    devices: Annotated[tuple[int, ...] | None, NoDecode] = Field(
        None, description="Use exactly these accelerators, such as 0,1, as `serve doctor` numbers them."
    )
    revision: str | None = Field(None, description="Branch, tag or commit on the Hub.")
    task: Task | None = Field(
        None, description="generate, embed or rerank. Default: as the model's files say."
    )
    base: str | None = Field(
        None, min_length=1, description="The model that an adapter is merged into. Default: the one it names."
    )
    base_revision: str | None = Field(None, description="The base's branch, tag or commit on the Hub.")
    chat_template: Path | None = Field(None, description="Lay out chats with this Jinja template.")
    draft: str | None = Field(
        None, min_length=1, description="A small model with the same tokenizer, which guesses tokens ahead."
    )
    draft_revision: str | None = Field(None, description="The draft's branch, tag or commit on the Hub.")
    no_speculation: bool = Field(False, description="Generate one token at a time, and guess none ahead.")
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")
    strict: bool = Field(False, description="Refuse to quantise, leave the accelerator or change engines.")
    force: bool = Field(False, description="Override a refusal that is only a prediction.")
    no_install: bool = Field(False, description="Refuse instead of installing an engine.")
    from_source: bool = Field(False, description="Build llama.cpp, even where a ready build would do.")
    offline: bool = Field(False, description="Use no network: cached models and installed engines only.")
    engine_python: Path | None = Field(None, description="Run the engine with this Python.")
    image: str | None = Field(None, description="The container image, for an engine that runs in one.")
    nodes: int = Field(1, ge=1, le=64, description="Spread the model over this many machines.")
    profile: str | None = Field(
        None, description="Plan for NAME[:COUNT] or a profile file, not this machine. `plan` also takes all."
    )

    host: str = Field("127.0.0.1", min_length=1, description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 takes a free one.")
    name: str | None = Field(None, min_length=1, description="The model's name in the API.")
    api_key: SecretStr | None = Field(None, description="The key that clients must send.")
    api_key_file: Path | None = Field(None, description="Read the key that clients must send from this file.")
    no_auth: bool = Field(False, description="Listen beyond loopback without a key.")
    allow_origin: Annotated[tuple[str, ...], NoDecode] = Field(
        (), description="Web origins that may call the server, separated by commas."
    )
    allow_image_urls: bool = Field(False, description="Fetch the image URLs and paths that clients name.")
    log_prompts: bool = Field(False, description="Log all the engine's output, which may quote clients.")
    idle_unload: Seconds | None = Field(
        None, description="Unload a model after this many seconds without a request. The next one loads it."
    )

    attach: str | None = Field(None, description="Serve the engine that already runs at this URL.")
    node_rank: int | None = Field(None, ge=0, description="This machine's number among --nodes; 0 serves.")
    leader: str | None = Field(None, description="The address of node 0.")
    log_format: Literal["text", "json"] = Field("text", description="text, or json for log collectors.")

    lock_timeout: Seconds = Field(600, description="Seconds to wait for a lock that another process holds.")
    stall_timeout: Seconds = Field(120, description="Seconds without progress that end an attempt.")
    start_timeout: Seconds = Field(
        1800, description="Seconds for a start, not counting downloads and builds."
    )
    drain_timeout: Seconds = Field(30, description="Seconds that running requests get to finish on a stop.")

    home: Path = Field(
        default_factory=lambda: user_cache_path("stoker"), description="Holds everything that Stoker writes."
    )
    shared_home: Path | None = Field(
        None, description="Another STOKER_HOME, only read, whose engines are used too."
    )
    engine_args: tuple[str, ...] = Field((), description="Passed on to the engine: the arguments after `--`.")

    _inherited: "Settings | None" = PrivateAttr(None)  # from the variables and the file alone
    _file: Path | None = PrivateAttr(None)  # given by --config
    _layers: Mapping[str, Mapping[str, Any]] = PrivateAttr({})  # by their place, weakest first

    @field_validator("backend", "dtype", "quantize", "task", "log_format", mode="before")
    @classmethod
    def _any_letter_case(cls, value: Any) -> Any:
        word = value.strip().lower() if isinstance(value, str) else value
        return DTYPE_ALIASES.get(word, word) if isinstance(word, str) else word

    @field_validator("devices", "allow_origin", mode="before")
    @classmethod
    def _comma_separated(cls, value: Any) -> Any:
        return [part.strip() for part in str(value).split(",")] if isinstance(value, str | int) else value

    @field_validator("model", "profile", "draft", "base", mode="before")
    @classmethod
    def _name_or_path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("models", mode="before")
    @classmethod
    def _tables(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and all(isinstance(table, dict) for table in value):
            return value
        raise ValueError('Write [[models]] and then model = "...", for each model')

    @field_validator("devices")
    @classmethod
    def _distinct(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if value is not None and (not value or min(value) < 0 or len(set(value)) < len(value)):
            raise ValueError("Give each device's number once, as in 0,1")
        return value

    @field_validator("cache_bits")
    @classmethod
    def _eight_or_sixteen(cls, value: int | None) -> int | None:
        if value not in (None, 8, 16):
            raise ValueError("Give 8 or 16")
        return value

    @field_validator("home", "shared_home", "engine_python", "api_key_file", "chat_template")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        # Not resolved: a virtual environment's python is a link, and its target is another environment.
        return path and Path(os.path.abspath(os.path.expanduser(path)))

    @property
    def is_follower(self) -> bool:
        """A node that computes for the first one, and has no API of its own."""
        return self.nodes > 1 and bool(self.node_rank)

    @property
    def asked_concurrency(self) -> int | None:
        """None if the user left it to the plan."""
        return self.concurrency if "concurrency" in self.model_fields_set else None

    @property
    def file_in_use(self) -> Path | None:
        """The settings file, whether --config names it or not."""
        return self._file or _default_file()

    @property
    def has_engine_args_as_flags(self) -> bool:
        """Given after `--`, and not by a variable or the settings file."""
        return self.engine_args != (self._inherited.engine_args if self._inherited else ())

    def changed(self, **values: object) -> "Settings":
        return self.model_copy(update=values)

    def flags(self) -> dict[str, Any]:
        """The flags that lead to these settings, on top of the user's variables and settings file."""
        inherited = self._inherited or Settings.model_construct()
        names = (*PLANNING, *SERVING, *DEADLINES, "log_format")
        given = {
            name: getattr(self, name) for name in names if getattr(self, name) != getattr(inherited, name)
        }
        if self.asked_concurrency != inherited.asked_concurrency:
            given["concurrency"] = self.concurrency
        return given | {"config": self._file}

    def without_flags(self, *names: str) -> "Settings":
        inherited = self._inherited or Settings.model_construct()
        settings = self.changed(**{name: getattr(inherited, name) for name in names})
        settings.model_fields_set.difference_update(set(names) - inherited.model_fields_set)
        return settings

    def with_own(self, table: Mapping[str, Any], where: str, without: Collection[str] = ()) -> "Settings":
        """For one of the [[models]]: its table wins over the rest of the file, and over nothing else."""
        layers = [
            (place, {key: value for key, value in layer.items() if key not in without})
            for place, layer in self._layers.items()
        ]
        layers.insert(len(layers) - ABOVE_THE_FILE, (where, dict(table)))
        return _from_layers(dict(layers), self._file)

    def key(self) -> str | None:
        if self.api_key_file is None:
            return self.api_key.get_secret_value().strip() if self.api_key else None
        key = read_user_text(self.api_key_file, "key file").strip()
        if "\n" in key:
            message = f"The key file {self.api_key_file} has more than one line."
            raise usage_error(message, "Keep only the key in it: a server has one.")
        if key:
            return key
        raise usage_error(f"The key file {self.api_key_file} is empty.", "Put the key in it.")


class _Variables(Settings, BaseSettings):
    model_config = {"env_prefix": "STOKER_", "env_ignore_empty": True}


def load_settings(flags: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Flags win over STOKER_* variables, which win over the settings file."""
    path = file or _default_file()
    layers = {
        "the LWS_* variables": {
            key: os.environ[name] for key, name in FROM_LEADER_WORKER_SET.items() if name in os.environ
        },
        f"the settings file {path}": _read_file(path) if path else {},
        "the STOKER_* variables": _read_variables(),
        "the options": {key: value for key, value in flags.items() if value is not None},
    }
    return _from_layers(layers, file)


def _from_layers(layers: Mapping[str, Mapping[str, Any]], file: Path | None) -> Settings:
    merged: dict[str, Any] = {}
    settings = Settings.model_construct()
    for where, layer in layers.items():
        try:
            inherited, settings = settings, Settings(**{**merged, **layer})
        except ValidationError as error:
            raise explain_invalid(error, where, Settings.model_fields) from error
        merged |= layer
    settings._inherited, settings._file, settings._layers = inherited, file, layers
    if settings.nodes > 1 and (settings.node_rank or 0) >= settings.nodes:
        raise usage_error(
            f"--node-rank is {settings.node_rank}, of {settings.nodes} nodes.", "Ranks count from 0."
        )
    if settings.context and settings.cache_tokens and settings.cache_tokens < settings.context:
        message = (
            f"--cache-tokens {settings.cache_tokens} cannot hold one request of --context {settings.context}."
        )
        raise usage_error(message, f"Give --cache-tokens {settings.context} or more, or a shorter --context.")
    if settings.draft and settings.no_speculation:
        raise usage_error("--draft asks for speculation, and --no-speculation forbids it.", "Give only one.")
    if settings.draft_revision and not settings.draft:
        raise usage_error("--draft-revision is given, and no draft.", "Give --draft too, or neither.")
    return settings


def as_dtype(word: str | None) -> Dtype | None:
    """The dtype that a word such as "half" stands for; None for any other word."""
    name = DTYPE_ALIASES.get(word or "", word)
    return next((dtype for dtype in get_args(Dtype) if dtype == name), None)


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
