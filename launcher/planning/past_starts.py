"""What earlier starts of one model showed about memory, kept for each engine and machine."""

import resource
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from launcher.files import digest, read_record, slug, write_json
from launcher.hardware.machine import Device, Machine
from launcher.models.model import Model

FORMAT = 1
FOLDER = "measurements"
SAME_FREE_MEMORY = 1.25  # With more free than this, what ran out before may fit.
LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_MEMLOCK, resource.RLIMIT_STACK)


@dataclass(frozen=True)
class Lesson:
    """Bytes on each device. Zero where nothing is known."""

    measured: int = 0  # by the last start that succeeded
    estimate: int = 0  # for that start
    unpredicted_bytes: int = 0  # what later estimates add
    most_memory: int = 0  # the largest estimate that is worth trying, after a start ran out
    longest_context: int = 0  # in tokens, likewise
    free_then: int = 0  # what was free when it ran out
    host_free_then: int = 0  # likewise, if it was main memory that ran out beside an accelerator
    conditions: str = ""  # a digest of all else that it depends on; the first records have none

    @property
    def changes_plans(self) -> bool:
        return bool(self.unpredicted_bytes or self.most_memory or self.longest_context)

    def under(self, conditions: str) -> "Lesson":
        """Nothing, if it was learned under other conditions."""
        known = self if self.conditions in ("", conditions) else Lesson()
        return replace(known, conditions=conditions)

    def on(self, device: Device, machine: Machine) -> "Lesson":
        """Without its limits, if much more is free now."""
        has_more = device.memory_free > self.free_then * SAME_FREE_MEMORY
        host_has_more = 0 < self.host_free_then * SAME_FREE_MEMORY < machine.memory_free
        if has_more or host_has_more:
            return replace(self, most_memory=0, longest_context=0)
        return self

    def limited_by(self, other: "Lesson") -> "Lesson":
        """With the stricter of each limit."""
        if not (other.most_memory or other.longest_context):
            return self
        return replace(
            self,
            most_memory=min(filter(None, (self.most_memory, other.most_memory)), default=0),
            longest_context=min(filter(None, (self.longest_context, other.longest_context)), default=0),
            free_then=other.free_then,
            host_free_then=other.host_free_then,
        )


def process_limits() -> tuple[int, ...]:
    """What `ulimit` allows this process and its engines. Any of these can look like too little memory."""
    return tuple(resource.getrlimit(kind)[0] for kind in LIMITS)


def remember(home: Path, model: Model, machine: Machine, engine: str, lesson: Lesson) -> None:
    path = _path(home, model, machine, engine)
    record = {"format": FORMAT, "model": model.origin.name, "engine": engine, "machine": _chips(machine)}
    with suppress(OSError):  # A full disk is no reason to stop a server.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, record | asdict(lesson))


def recall(
    home: Path, models: Iterable[Model], machine: Machine, engines: list[str]
) -> dict[tuple[str, str], Lesson]:
    """By the model's identity and the engine's name."""
    lessons = {}
    for model in models:
        for engine in engines:
            record = read_record(_path(home, model, machine, engine), FORMAT) or {}
            values = {name: record.get(name) for name in Lesson.__dataclass_fields__ if name != "conditions"}
            if numbers := {name: value for name, value in values.items() if type(value) is int and value > 0}:
                conditions = str(record.get("conditions") or "")
                lessons[model.origin.identity, engine] = Lesson(**numbers, conditions=conditions)
    return lessons


def _chips(machine: Machine) -> list[str]:
    devices = (*machine.accelerators, machine.host)
    return [*(f"{d.name}, {d.memory_total} bytes" for d in devices), *filter(None, [machine.driver])]


def _path(home: Path, model: Model, machine: Machine, engine: str) -> Path:
    key = digest(model.origin.identity, engine, _chips(machine))
    return home / FOLDER / f"{slug(model.origin.name)}-{slug(engine)}-{key}.json"
