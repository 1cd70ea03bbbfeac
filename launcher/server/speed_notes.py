"""Records the speed that single clients get while a model is served, for the plans of later starts."""

import time

from launcher.facts.learned import remember_speeds
from launcher.gateway.lone_replies import LoneReplies
from launcher.planning.plan import Plan
from launcher.process.other_load import OtherLoad

LOOK_SECONDS = 1.0
WRITE_SECONDS = 5.0


class SpeedNotes:
    """For one start of an engine. Replies count only if other programs left its cores alone."""

    def __init__(self, plan: Plan, replies: LoneReplies, others: OtherLoad) -> None:
        self._plan = plan
        self._replies = replies
        self._others = others
        self._needs_cores = plan.setup.device.kind == "cpu" or plan.setup.spills
        self._looked = self._written = self._quiet_since = time.monotonic()
        self._samples: list[float] = []

    def update(self) -> None:
        """Cheap enough to call several times a second."""
        if time.monotonic() - self._looked >= LOOK_SECONDS:
            self._collect()
        if self._samples and time.monotonic() - self._written >= WRITE_SECONDS:
            self._write()

    def close(self) -> None:
        self._collect()
        if self._samples:
            self._write()

    def _collect(self) -> None:
        finished = [self._replies.finished.popleft() for _ in range(len(self._replies.finished))]
        self._looked = time.monotonic()
        if self._needs_cores and self._others.was_busy():
            self._quiet_since = self._looked
        self._samples += [reply.tokens_per_second for reply in finished if reply.started >= self._quiet_since]

    def _write(self) -> None:
        remember_speeds(self._plan, self._samples)
        self._samples.clear()
        self._written = time.monotonic()
