"""Removes a model's download, and the copies and records that Stoker made of it."""

from dataclasses import dataclass
from pathlib import Path

from launcher.errors import usage_error
from launcher.workspace import Workspace


@dataclass(frozen=True)
class Removed:
    kind: str  # as `serve cache` calls it
    path: Path
    bytes: int


@dataclass(frozen=True)
class Left:
    """Files of the model that are not Stoker's to remove."""

    path: Path
    reason: str
    command: str | None  # that would remove them


@dataclass(frozen=True)
class Removal:
    model: str
    removed: tuple[Removed, ...]
    left: tuple[Left, ...]  # If there are any, `serve list` may still show the model.

    @property
    def freed_bytes(self) -> int:
        return sum(each.bytes for each in self.removed)


def remove_model(model: str, workspace: Workspace) -> Removal:
    """Remove what Stoker keeps of a model. It uses no network.

    Raises a StokerError, and removes nothing, if no such model is here (`model-not-found`), if an engine
    uses it (`model-in-use`), or if none of its files are Stoker's (`model-not-ours`).
    """
    raise usage_error(f"{model} cannot be removed yet.", "Use `serve cache --clean`.")
