"""What every served model has, whether Stoker starts its engine or attaches to one."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from launcher.errors import StokerError, during
from launcher.gateway.engine_client import engine_failure
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.gateway.upstream import Upstream
from launcher.planning.plan import Plan
from launcher.process.probe import in_background
from launcher.server.ledger import MemoryLedger
from launcher.server.liveness import Liveness
from launcher.server.starts import with_evidence
from launcher.server.state.store import StateStore
from launcher.workspace import Workspace

DOUBT_ADVICE = "Check that its config, tokenizer and weights belong together. --strict refuses such a model."


class Clock:
    """The time between restarts. Tests pass one that does not wait."""

    def now(self) -> float:
        return time.monotonic()

    def pause(self, seconds: float, workspace: Workspace) -> None:
        workspace.pause(seconds)


@dataclass(frozen=True)
class ServerContext:
    """What the models of one server share."""

    gateway: Gateway
    on_change: Callable[[], None]  # called from any thread, when a model's state or log has changed
    have_all_failed: Callable[[], bool]
    clock: Clock
    ledger: MemoryLedger
    saved_state: StateStore


@dataclass(frozen=True)
class Ready:
    """The result of a start that succeeded."""

    plan: Plan | None  # None for an attached engine
    engine_pid: int | None
    doubt: StokerError | None

    @property
    def sanity(self) -> str:
        return "doubtful" if self.doubt else "ok"


class ModelRunner(ABC):
    """Keeps one model ready, on a thread that starts here and waits for `wanted`.

    Other threads may read its public attributes. The model's state is `proxy.state`.
    """

    def __init__(self, model: str, proxy: EngineProxy, server: ServerContext, workspace: Workspace) -> None:
        self.model = model  # as the user named it
        self.proxy = proxy
        self.server = server
        self.gateway = server.gateway
        self.workspace = workspace
        self.last_start: Ready | None = None  # the latest that succeeded
        self.logs: tuple[str, ...] = ()  # of its latest engines, oldest first
        self.wanted = threading.Event()  # set when the model is to be loaded
        self.woken = threading.Event()  # set when it may have to be unloaded
        self._opening = threading.Lock()
        proxy.ensure_ready = self.wanted.set
        proxy.wake_runner = self.woken.set
        self.ended: Future[None] = in_background(self._run_when_wanted)  # by `stop`, or by a final error

    def stop(self) -> None:
        self.workspace.cancelled.set()
        self.wanted.set()
        self.woken.set()

    @property
    def has_started(self) -> bool:
        """Whether the server's Ready need not wait for it any more."""
        return self.last_start is not None

    def to_json(self) -> dict[str, Any]:
        """Of a model that has not been loaded yet, only the name is known."""
        with self._opening:
            ready = self.last_start
        return {
            "name": self.proxy.name,
            "engine_pid": ready and ready.engine_pid,
            "sanity": ready and ready.sanity,
            "plan": ready and ready.plan and ready.plan.to_json(),
        }

    @abstractmethod
    def run(self) -> None:
        """Start the model and keep it ready. Returns only by an exception."""

    def _run_when_wanted(self) -> None:
        with suppress(CancelledError), during("plan"):
            self._wait_until_wanted()
            self.run()

    def _wait_until_wanted(self) -> None:
        self.workspace.raise_if_cancelled()
        self.wanted.wait()
        self.workspace.raise_if_cancelled()

    def _open(self, ready: Ready, upstream: Upstream, plan: Mapping[str, Any]) -> None:
        """Let clients reach the engine."""
        is_first = self.last_start is None
        with self._opening:  # A request that waited may ask for `to_json` at once.
            self.gateway.open(self.proxy, upstream, plan, ready.sanity)
            if ready.doubt:
                self.workspace.reporter.warn(f"DOUBTFUL: {with_evidence(ready.doubt)}\n{DOUBT_ADVICE}")
            self.last_start = ready
        if not is_first:
            self.workspace.reporter.fact("Ready", "again (sanity: doubtful)" if ready.doubt else "again")
        self.server.on_change()

    def _close(self, failure: str) -> None:
        """End the model's requests with this message, and refuse new ones."""
        self.gateway.close(self.proxy, engine_failure(failure))
        self.server.on_change()

    def _become(self, state: ModelState) -> None:
        self.proxy.state = state
        self.server.on_change()

    def _liveness(self) -> Liveness:
        return Liveness(self.proxy, self.gateway, self.workspace.settings.stall_timeout)
