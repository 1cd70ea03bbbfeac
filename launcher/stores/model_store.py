"""The protocol of a store: a place that models come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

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

    @property
    def address(self) -> str:
        return self.store.scheme + self.name


@dataclass(frozen=True)
class AccessToken:
    """How a store's client is given its credential."""

    key: str  # its name in a Kubernetes secret, and the ending of a service's private file
    variables: tuple[str, ...]  # any of them may hold it; the first is the usual one
    file_variable: str  # names a file that holds it


class ModelStore(ABC):
    """A store whose files are read in place. One whose files are downloaded is a `RemoteStore`."""

    name: str  # in the JSON of `serve list`
    scheme = ""  # written before a model's name, such as ollama://
    variable_prefixes: tuple[str, ...] = ()  # of the environment variables that it reads
    token: AccessToken | None = None

    @abstractmethod
    def resolve(self, text: str, revision: str | None) -> Reference | None:
        """Parse a MODEL argument, without the network. None if it names no model of this store."""

    @abstractmethod
    def read(self, reference: Reference, reader: Callable[[ModelFiles], T], home: Path, offline: bool) -> T:
        """Call `reader` with the model's files. It may be called again, with another copy of them."""

    def list_models(self, home: Path) -> Iterable[Reference]:
        """The store's models that are on this machine."""
        return ()

    def service_variables(self) -> Mapping[str, str]:
        """Environment variables that a service needs to find the same files as this shell."""
        return {}
