"""One model's life behind the gateway, on a thread of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from launcher.errors import StokerError, during
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.gateway.upstream import Upstream
from launcher.planning.plan import Plan
from launcher.process.probe import in_background
from launcher.server.liveness import Liveness
from launcher.server.starts import with_evidence
from launcher.workspace import Workspace

DOUBT_ADVICE = "Check that its config, tokenizer and weights belong together. --strict refuses such a model."
ENGINE_LOGS_KEPT = 4  # a start, and the restarts before a model has failed


@dataclass(frozen=True)
class Ready:
    plan: Plan | None  # None for an attached engine
    engine_pid: int | None
    doubt: StokerError | None

    @property
    def sanity(self) -> str:
        return "doubtful" if self.doubt else "ok"


class ModelLife(ABC):
    """Other threads read `state`, `ready`, `failure` and `logs`, and hear of changes through `on_change`."""

    def __init__(self, proxy: EngineProxy, gateway: Gateway, workspace: Workspace) -> None:
        self.proxy, self.gateway, self.workspace = proxy, gateway, workspace
        self.state = "starting"  # then ready, restarting, unloaded or failed
        self.ready: Ready | None = None  # of the latest start that succeeded
        self.failure: StokerError | None = None  # while it is failed
        self.logs: tuple[str, ...] = ()  # of its latest engines, oldest first
        self._on_change: Callable[[], None] = lambda: None

    def start(self, on_change: Callable[[], None]) -> "Future[None]":
        """The future ends with the error of a first start that fails, or else after `stop`."""

        def live() -> None:
            with suppress(CancelledError), during("plan"):
                self.run()

        self._on_change = on_change
        return in_background(live)

    def stop(self) -> None:
        self.workspace.cancelled.set()

    @abstractmethod
    def run(self) -> None: ...

    def _open(self, ready: Ready, upstream: Upstream, plan: Mapping[str, Any]) -> None:
        self.gateway.open(self.proxy, upstream, plan, ready.sanity)
        if ready.doubt:
            self.workspace.reporter.warn(f"DOUBTFUL: {with_evidence(ready.doubt)}\n{DOUBT_ADVICE}")
        if self.ready:
            self.workspace.reporter.fact("Ready", "again (sanity: doubtful)" if ready.doubt else "again")
        self.ready = ready
        self._become("ready")

    def _liveness(self) -> Liveness:
        return Liveness(self.proxy, self.gateway, self.workspace.settings.stall_timeout)

    def _note_log(self, log: str) -> None:
        self.logs = (*self.logs, log)[-ENGINE_LOGS_KEPT:]
        self._on_change()

    def _become(self, state: str, failure: StokerError | None = None) -> None:
        self.state, self.failure = state, failure
        self._on_change()
