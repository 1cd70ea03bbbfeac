"""How library code tells the user what is going on, without printing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Stage:
    """A slow step. Its owner updates `done` and `detail`; whoever shows it reads them."""

    name: str
    title: str
    total: int | None = None
    unit: Literal["bytes", "steps"] = "bytes"
    done: int = 0
    detail: str = ""
    started: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started


class Reporter:
    """Keeps track of the stages and shows nothing. The command line has subclasses that print."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []  # that are running: an install may go on beside a download
        self.durations: dict[str, float] = {}

    @property
    def current(self) -> Stage | None:
        return next(reversed(self.stages), None)

    def fact(self, label: str, text: str) -> None:
        """Something that was found or decided."""

    def warn(self, text: str) -> None:
        """Something that went wrong, and what is done about it."""

    def engine_output(self, line: str) -> None:
        """One line from an engine or an installer."""

    def request(self, id: str, route: str, status: int, seconds: float, key_name: str) -> None:
        """A client's request has ended. Never its prompt, or its key."""

    def stage_started(self, stage: Stage) -> None:
        pass

    def stage_ended(self, stage: Stage, succeeded: bool) -> None:
        pass

    @contextmanager
    def stage(
        self, name: str, title: str, total: int | None = None, unit: Literal["bytes", "steps"] = "bytes"
    ) -> Iterator[Stage]:
        stage, succeeded = Stage(name, title, total, unit), False
        self.stages.append(stage)
        self.stage_started(stage)
        try:
            yield stage
            succeeded = True
        finally:
            self.stages.remove(stage)
            self.durations[name] = stage.elapsed
            self.stage_ended(stage, succeeded)


class ModelReporter(Reporter):
    """Keeps one model's stages apart from the others'. `prefix` says whose each message is."""

    def __init__(self, shown_by: Reporter, prefix: str) -> None:
        super().__init__()
        self._shown_by, self._prefix = shown_by, prefix

    def fact(self, label: str, text: str) -> None:
        self._shown_by.fact(label, self._prefix + text)

    def warn(self, text: str) -> None:
        self._shown_by.warn(self._prefix + text)

    def engine_output(self, line: str) -> None:
        self._shown_by.engine_output(self._prefix + line)

    def stage_started(self, stage: Stage) -> None:
        stage.title = self._prefix + stage.title
        self._shown_by.stages.append(stage)
        self._shown_by.stage_started(stage)

    def stage_ended(self, stage: Stage, succeeded: bool) -> None:
        self._shown_by.stages.remove(stage)
        self._shown_by.stage_ended(stage, succeeded)
