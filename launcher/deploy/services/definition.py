"""Describes a service that serves as this shell would, with every secret kept out of its file."""

import os
import pwd
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_config_path

from launcher.config import Settings
from launcher.credentials import SECRET_NAME, has_login
from launcher.errors import usage_error
from launcher.facts.gather import load_backends
from launcher.flags import options
from launcher.models.origin import Origin
from launcher.planning.commands import SECRET
from launcher.process.kept import python_module
from launcher.stores.model_store import ModelStore
from launcher.stores.table import HUBS, STORES, access_tokens, remote_stores, stores_of

RESTART_SECONDS = 30
MAY_BE_A_PATH = ("draft", "base", "profile")
# Variables that decide what is planned, installed and run. Each store and backend adds its own.
CARRIED = re.compile(
    r"""(?i:STOKER_.+)|(PIP|UV|CONDA_CHANNEL|MAMBA_CHANNEL|SSL_CERT)_.+
    |(CUDA|HIP|ROCR|ROCM|HSA|ASCEND|VK|NCCL|GLOO|OMP|TORCH|PYTORCH|TRITON)_.+
    |(?i:(HTTPS?|ALL|NO)_PROXY)|(REQUESTS|CURL)_CA_BUNDLE|XDG_(CACHE|CONFIG)_HOME|(CONDA|MAMBA)RC
    |(LD_LIBRARY_|PYTHON)?PATH|CC|CXX|(DOCKER|CONTAINER)_HOST""",
    re.X,
)


@dataclass(frozen=True)
class ServiceDefinition:
    name: str
    description: str
    command: Sequence[str]
    variables: Mapping[str, str]
    folder: Path  # Relative paths in the settings file and the engine's arguments start here.
    home: Path
    user: str | None  # for a service of the system; None for one of the user's own
    stop_seconds: int
    secret_files: Mapping[str, Path]  # by the variable whose value the user must save there
    withheld: Sequence[str]  # other variables with a secret in them

    def as_root(self, command: str) -> str:
        return f"sudo {command}" if self.user and os.geteuid() else command

    def commands_to_save(self, printer: str, path: Path) -> Iterator[str]:
        """Shell commands that save the secrets and the service's file, which the command `printer` prints."""
        for variable, file in self.secret_files.items():
            folder, target = shlex.quote(str(file.parent)), shlex.quote(str(file))
            yield f"(umask 077 && mkdir -p {folder} && printenv {variable} > {target})"
        if self.user:
            yield f"{printer} | {self.as_root('tee')} {shlex.quote(str(path))} > /dev/null"
        else:
            yield f"mkdir -p {shlex.quote(str(path.parent))}"
            yield f"{printer} > {shlex.quote(str(path))}"


def describe_service(
    name: str,
    description: str,
    models: Sequence[str],
    origins: Sequence[Origin],
    settings: Settings,
    is_system: bool,
    stop_seconds: int,
) -> ServiceDefinition:
    """Describe the service. `models` are the MODEL arguments of the command, and `origins` their files."""
    secret_files: dict[str, Path] = {}
    flags = settings.flags()
    flags |= {key: _absolute(flags[key]) for key in MAY_BE_A_PATH if flags.get(key)}
    flags["config"] = settings.file_in_use and os.path.abspath(settings.file_in_use)
    given = (variable for variable, value in os.environ.items() if value.strip())
    key_variable = next((variable for variable in given if variable.upper() == "STOKER_API_KEY"), None)
    if key_variable and not settings.api_key_file:
        # Until the file is there, the server refuses to start.
        flags["api_key_file"] = secret_files[key_variable] = private_file(name, "key")
    command = _command(models, flags, settings)

    # A shell often holds a cloud's keys for other work. The service gets them only if it needs them.
    unused = set(remote_stores()) - set(stores_of(origins))
    if settings.on_demand:  # It serves whatever has been downloaded from a hub.
        unused -= set(HUBS.values())
    stores = [store for store in STORES if store not in unused]
    carried = _carried_variables(stores)
    withheld = sorted(key for key, value in carried.items() if _is_secret(key, value))
    variables = {key: value for key, value in carried.items() if key not in withheld}
    variables["STOKER_HOME"] = str(settings.home)
    for store in stores:
        variables.update(store.service_variables())
    for token in (token for store in stores for token in store.tokens):
        holder = next(filter(os.environ.get, token.variables), None)
        if holder:
            secret_files[holder] = private_file(name, token.key)
            variables[token.file_variable] = str(secret_files[holder])
    return ServiceDefinition(
        name,
        description,
        command,
        dict(sorted(variables.items())),
        Path.cwd(),
        settings.home,
        _user_name() if is_system else None,
        stop_seconds,
        secret_files,
        withheld,
    )


def _command(models: Sequence[str], flags: Mapping[str, object], settings: Settings) -> list[str]:
    in_tables = [table.get(key) for table in settings.models for key in ("name", "model")]
    named = [model if model in in_tables else _absolute(model) for model in models]
    engine_args = ("--", *settings.engine_args) if settings.has_engine_args_as_flags else ()
    command = [*program(), "run", *named, *options(**flags), *engine_args]
    # Each MODEL has been checked already, and its tag may follow an @.
    others = [word for word in command if word not in (*named, settings.draft)]
    if SECRET.search(shlex.join(engine_args)) or any(map(has_login, others)):
        message = "An argument holds a key or a password, and others can read a service's file."
        raise usage_error(message, "Move it to a settings file that only you can read, and give --config.")
    return command


def _carried_variables(stores: Sequence[ModelStore]) -> dict[str, str]:
    """This shell's variables that Stoker, a store or an engine reads. A service starts with none of them."""
    backends, _ = load_backends()
    prefixes = tuple(prefix for store in stores for prefix in store.variable_prefixes)
    prefixes += tuple(prefix for backend in backends for prefix in backend.variable_prefixes)
    passed_another_way = {"STOKER_API_KEY", "STOKER_CONFIG"}
    for token in access_tokens():
        passed_another_way.update(token.variables)
    return {
        name: value
        for name, value in os.environ.items()
        if (CARRIED.fullmatch(name) or name.startswith(prefixes)) and name.upper() not in passed_another_way
    }


def program() -> list[str]:
    script = Path(sys.executable).with_name("stoker")
    return [str(script)] if script.is_file() else python_module("launcher")


def private_file(name: str, kind: str) -> Path:
    return user_config_path("stoker") / f"{name}.{kind}"


def _absolute(text: str) -> str:
    path = os.path.expanduser(text)
    return os.path.abspath(path) if os.path.exists(path) else text


def _is_secret(name: str, value: str) -> bool:
    has_secret_flag = SECRET.search(re.sub(r'",\s*"', " ", value))  # STOKER_ENGINE_ARGS is a list in JSON.
    return bool(SECRET_NAME.search(name) or has_login(value) or has_secret_flag)


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
