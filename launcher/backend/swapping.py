"""What an engine can keep while its model is unloaded: its conversations, or its whole process, asleep."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from launcher.config import Settings
from launcher.hardware.machine import Machine
from launcher.units import GIB

STATE_MEMORY_SHARE = 8  # The default bound is this part of main memory, or of --max-memory.
STATE_FOLDER_BYTES = 16 * GIB


class EngineRefusal(Exception):
    """The engine answered a call with an error, and still runs."""


class EngineCall(Protocol):
    """Calls a route of the running engine, and returns its JSON. A call with a body is a POST."""

    def __call__(self, route: str, body: Any = None) -> Any: ...


@dataclass(frozen=True)
class Conversation:
    """One sequence of tokens in an engine's KV cache. It stays equal until a request changes it."""

    id: int  # the engine's number for it
    version: int  # any number that changes when the conversation does
    least_bytes: int = field(default=0, compare=False)  # of its file; 0 if the engine does not say


class Conversations(Protocol):
    """Moves conversations between one idle engine and files in `Site.scratch`.

    Each file is a link, which must be opened and never replaced. A write to it fails when memory runs out.
    """

    def held(self, call: EngineCall) -> Sequence[Conversation]:
        """What the engine holds, the most recently used first."""

    def save(self, call: EngineCall, conversation: Conversation, file: Path) -> bool:
        """Write one of them. False if it is not worth keeping."""

    def restore(self, call: EngineCall, files: Sequence[Path]) -> Sequence[Conversation | None]:
        """Replace what the engine holds with these files, of which the most recently used is first.

        Returns what each has become, or None where the engine could not take it.
        """


@dataclass(frozen=True)
class Sleep:
    """How an engine moves its weights to main memory, and back. Both routes take an empty POST."""

    sleep_route: str
    wake_route: str
    device_bytes: int  # what it still holds of each device while it sleeps
    host_bytes: int  # the main memory that it then needs, besides `Memory.host`


def may_be_unloaded(settings: Settings) -> bool:
    """Whether the model may leave memory and come back while its server runs, and may keep anything then."""
    if settings.state_memory is not None:
        return settings.state_memory > 0
    return bool(settings.idle_unload or (settings.on_demand and not settings.pin))


def keeps_conversations(settings: Settings, machine: Machine) -> bool:
    """Whether the server will save the engine's conversations. Only Linux has files that are not on disk."""
    return bool(settings.state_folder) or (may_be_unloaded(settings) and machine.os == "linux")


def state_memory_bound(settings: Settings, memory_total: int) -> int:
    """The main memory for the saved conversations of all models together."""
    if settings.state_folder:
        return 0
    if settings.state_memory is not None:
        return settings.state_memory
    return min(memory_total, settings.max_memory or memory_total) // STATE_MEMORY_SHARE


def state_folder_bound(settings: Settings) -> int:
    return settings.state_folder_size or STATE_FOLDER_BYTES
