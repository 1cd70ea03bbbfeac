"""Follows a change of the catalogue, for a client that waits for it."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeVar

from launcher.process.probe import in_background
from launcher.report import Stage
from launcher.workspace import Workspace

EVERY_SECONDS = 0.2

T = TypeVar("T")


class Progress(Generic[T]):
    """Runs the work on a thread. The work gets a callback, to which it passes each workspace that it uses."""

    def __init__(self, work: Callable[[Callable[[Workspace], None]], T]) -> None:
        self._workspace: Workspace | None = None
        self._is_cancelled = False
        self.result: Future[T] = in_background(partial(work, self._watch))

    @property
    def stage(self) -> Stage | None:
        return self._workspace.reporter.current if self._workspace else None

    def cancel(self) -> None:
        """End a download or an install, because the client has gone."""
        self._is_cancelled = True
        if self._workspace:
            self._workspace.cancelled.set()

    def _watch(self, workspace: Workspace) -> None:
        self._workspace = workspace
        if self._is_cancelled:
            workspace.cancelled.set()
