"""The protocol of a store: a place that models come from."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

from launcher.errors import usage_error
from launcher.files import read_user_text
from launcher.models.model_files import ModelFiles

T = TypeVar("T")


@dataclass(frozen=True)
class Reference:
    """A parsed MODEL argument."""

    store: "ModelStore"
    text: str  # as the user wrote it
    name: str  # in the store
    revision: str | None = None
    variant: str | None = None  # a GGUF file's name, or a type such as Q4_K_M
    prefix: str = ""  # in place of the store's scheme, if that would not lead back to the store

    @property
    def address(self) -> str:
        return (self.prefix or self.store.scheme) + self.name


@dataclass(frozen=True)
class AccessToken:
    """How a store's client is given its credential."""

    key: str  # its name in a Kubernetes secret, and the ending of a service's private file
    variables: tuple[str, ...]  # any of them may hold it; the first is the usual one
    file_variable: str  # names a file that holds it

    @classmethod
    def held_by(cls, *variables: str) -> "AccessToken":
        """A credential whose key and file variable are named after its usual variable."""
        return cls(variables[0].lower().replace("_", "-"), variables, f"{variables[0]}_FILE")

    def read(self) -> str:
        """The credential, or "" if none is given."""
        given = given_variables(*self.variables)
        if not given and (path := os.environ.get(self.file_variable)):
            given = {self.file_variable: read_user_text(Path(path), "credential's file").strip()}
        variable, value = next(iter(given.items()), ("", ""))
        is_json = value.startswith("{")
        if not is_json and not (value.isascii() and value.isprintable()):
            raise usage_error(
                f"{variable} gives a character that no credential has.", "Copy it again, as one line."
            )
        return value


class ModelStore(ABC):
    """A store whose files are read in place. One whose files are downloaded is a `RemoteStore`."""

    name: str  # in the JSON of `serve list`
    owner = "you"  # of the files that are read in place, for messages
    scheme = ""  # written before a model's name, such as ollama://
    variable_prefixes: tuple[str, ...] = ()  # of the environment variables that it reads
    tokens: tuple[AccessToken, ...] = ()
    identity_labels: Mapping[str, str] = MappingProxyType({})  # that a pod needs to get its cloud identity

    @abstractmethod
    def resolve(self, text: str, revision: str | None) -> Reference | None:
        """Parse a MODEL argument, without the network. None if it names no model of this store."""

    @abstractmethod
    def read(self, reference: Reference, reader: Callable[[ModelFiles], T], home: Path, offline: bool) -> T:
        """Call `reader` with the model's files. It may be called again, with another copy of them."""

    def list_models(self, home: Path) -> Iterable[Reference]:
        """The store's models that are on this machine."""
        return ()

    def weights_here(self, reference: Reference, home: Path) -> list[str]:
        """The names of a listed model's weight files on this machine, if a tag may choose among them."""
        return []

    @abstractmethod
    def location(self, reference: Reference, home: Path) -> Path:
        """The folder or file on this machine that changes when the model does. It need not exist."""

    def removal_command(self, reference: Reference) -> str | None:
        """The other program's command that removes a model which is read in place."""
        return None

    def service_variables(self) -> Mapping[str, str]:
        """Environment variables that a service needs to find the same files as this shell."""
        return {}

    def pod_variables(self, has_identity: bool) -> Mapping[str, str]:
        """Environment variables that lead a pod to the same server as this shell.

        `has_identity` says that the pod has a service account, which its cloud may know.
        """
        return {}


def given_variables(*names: str) -> dict[str, str]:
    """Those of these environment variables that have a value."""
    return {name: os.environ[name].strip() for name in names if os.environ.get(name, "").strip()}


def first_given(*names: str) -> str:
    """The value of the first of these environment variables that has one, or else an empty text."""
    return next(iter(given_variables(*names).values()), "")


def is_true(*names: str) -> bool:
    """Whether the first of these environment variables that has a value turns something on."""
    return first_given(*names).lower() in ("1", "true", "yes", "on")
