"""The set of models that one server has. One model is a list of one."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import NoReturn, TypeVar

import psutil

from launcher.config import Settings
from launcher.config.model_list import ListedModel
from launcher.errors import StokerError
from launcher.facts.gather import load_backends
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.planning.plan import Facts
from launcher.planning.together import share_out, tip_to_take_turns
from launcher.server.attach import Attachment
from launcher.server.ledger import MemoryLedger
from launcher.server.on_demand import OnDemandRunner
from launcher.server.runner import Clock, ModelRunner, ServerContext
from launcher.server.state.store import open_store
from launcher.server.supervisor import Supervisor
from launcher.workspace import Workspace

STEP_STOP_SECONDS = 5  # for a step that cannot be cancelled, such as a request to the Hub
ENGINE_STOP_SECONDS = 45

AnyRunner = TypeVar("AnyRunner", bound=ModelRunner)


class ModelManager:
    """Any thread may add and remove models. On the way out, every engine ends."""

    def __init__(self, gateway: Gateway, settings: Settings, clock: Clock | None = None) -> None:
        self.runners: tuple[ModelRunner, ...] = ()
        self.gateway = gateway
        self.ledger = MemoryLedger(settings)
        self._on_demand = settings.on_demand
        self._changes = queue.SimpleQueue[None]()
        self._listing = threading.Lock()
        saved_state = open_store(settings, self.ledger)
        self._server = ServerContext(
            gateway, self._note_change, self._have_all_failed, clock or Clock(), self.ledger, saved_state
        )
        self._apis = {backend.name: backend.api for backend in load_backends()[0]}

    def __enter__(self) -> "ModelManager":
        return self

    def __exit__(self, *_: object) -> None:
        _stop(self.runners)

    def add(self, model: str, workspace: Workspace) -> ModelRunner:
        """List a model, with the settings in its own workspace. The gateway answers 503 until it is ready."""
        proxy = EngineProxy(workspace.settings.name or model, self._apis, workspace)
        kind = Attachment if workspace.settings.attach else Supervisor
        return self._list(kind(model, proxy, self._server, workspace))

    def add_on_demand(self, name: str, listed: ListedModel, workspace: Workspace) -> OnDemandRunner:
        """List a model that its first request loads."""
        proxy = EngineProxy(name, self._apis, workspace)
        runner = OnDemandRunner(listed, proxy, self._server, workspace)
        self.gateway.run(proxy.stand_by(""))
        return self._list(runner)

    def _list(self, runner: AnyRunner) -> AnyRunner:
        with self._listing:
            self.runners = (*self.runners, runner)
            self.gateway.add_model(runner.proxy)
        runner.ended.add_done_callback(lambda _: self._note_change())
        self._note_change()
        return runner

    def remove(self, runner: ModelRunner) -> None:
        """End the model's requests and its engine, and unlist it."""
        with self._listing:
            self.runners = tuple(other for other in self.runners if other is not runner)
            self.gateway.remove_model(runner.proxy)
        _stop([runner])
        self._note_change()

    def ensure_ready(self, runner: ModelRunner) -> None:
        """Begin to load the model, unless it is loaded. This does not wait."""
        if runner.proxy.state is not ModelState.READY:
            runner.wanted.set()

    def share_machine(self, gathered: Sequence[Facts], workspace: Workspace) -> None:
        """Plan the models to fit together. `gathered` has the facts of those that are not attached."""
        supervisors = [runner for runner in self.runners if isinstance(runner, Supervisor)]
        shared = share_out(gathered, workspace.settings)
        for supervisor, facts in zip(supervisors, shared, strict=True):
            supervisor.use_facts(facts)
        if tip := tip_to_take_turns(gathered, shared, workspace.settings):
            workspace.reporter.fact("Tip", tip)

    def serve(self, on_change: Callable[[], None], on_stop: Callable[[], None]) -> NoReturn:
        """Start every model that does not wait for a request. The callbacks run on this thread.

        It raises KeyboardInterrupt once the requests have drained, or the error that ended a model.
        """
        try:
            for runner in self.runners:
                if not runner.has_started:
                    self.ensure_ready(runner)
            on_change()
            while True:
                with suppress(queue.Empty):  # A signal may reach another thread, and wake only that.
                    self._changes.get(timeout=0.25)
                    while not self._changes.empty():
                        self._changes.get()
                    self._raise_failure()
                    on_change()
        except KeyboardInterrupt:
            on_stop()
            self.gateway.drain()
            raise

    def _note_change(self) -> None:
        self._changes.put(None)

    def _have_all_failed(self) -> bool:
        if self._on_demand:  # Another model may come at any time.
            return False
        return all(runner.proxy.state is ModelState.FAILED for runner in self.runners)

    def _raise_failure(self) -> None:
        for runner in self.runners:
            error = runner.ended.exception() if runner.ended.done() else None
            if isinstance(error, StokerError) and len(self.runners) > 1:
                error.message = f"{runner.proxy.name}: {error.message}"
            if error:
                raise error


def _stop(runners: Sequence[ModelRunner]) -> None:
    for runner in runners:
        runner.stop()
    started = time.monotonic()
    while wait([runner.ended for runner in runners], 0.05).not_done:
        limit = ENGINE_STOP_SECONDS if psutil.Process().children() else STEP_STOP_SECONDS
        if time.monotonic() - started > limit:
            return  # The keepers end what is left, when we exit.
