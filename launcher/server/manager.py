"""The set of models that one server has. One model is a list of one."""

import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import NoReturn

import psutil

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.gather import load_backends
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.planning.plan import Facts
from launcher.planning.together import share_out
from launcher.server.attach import Attachment
from launcher.server.runner import Clock, ModelRunner, ServerContext
from launcher.server.supervisor import Supervisor
from launcher.workspace import Workspace

STEP_STOP_SECONDS = 5  # for a step that cannot be cancelled, such as a request to the Hub
ENGINE_STOP_SECONDS = 45


class ModelManager:
    def __init__(self, gateway: Gateway, clock: Clock | None = None) -> None:
        self.runners: tuple[ModelRunner, ...] = ()
        self._changes = queue.SimpleQueue[None]()
        self._server = ServerContext(gateway, self._note_change, self._have_all_failed, clock or Clock())
        self._apis = {backend.name: backend.api for backend in load_backends()[0]}

    def add(self, model: str, workspace: Workspace) -> ModelRunner:
        """List a model, with the settings in its own workspace. The gateway answers 503 until it is ready."""
        proxy = EngineProxy(workspace.settings.name or model, self._apis, workspace)
        kind = Attachment if workspace.settings.attach else Supervisor
        runner = kind(model, proxy, self._server, workspace)
        runner.ended.add_done_callback(lambda _: self._note_change())
        proxy.ensure_ready = partial(self.ensure_ready, runner)
        self.runners = (*self.runners, runner)
        self._server.gateway.add_model(proxy)
        return runner

    def remove(self, runner: ModelRunner) -> None:
        """End the model's requests and its engine, and unlist it."""
        self.runners = tuple(other for other in self.runners if other is not runner)
        self._server.gateway.remove_model(runner.proxy)
        _stop([runner])
        self._note_change()

    def ensure_ready(self, runner: ModelRunner) -> None:
        """Begin to load the model, unless it is loaded. This does not wait."""
        if runner.proxy.state is not ModelState.READY:
            runner.wanted.set()

    def share_machine(self, gathered: Sequence[Facts], settings: Settings) -> None:
        """Plan the models to fit together. `gathered` has the facts of those that are not attached."""
        supervisors = [runner for runner in self.runners if isinstance(runner, Supervisor)]
        for supervisor, whole, shared in zip(
            supervisors, gathered, share_out(gathered, settings), strict=True
        ):
            self._server.ledger.note_machine(whole.machine)
            supervisor.use_facts(shared)

    def serve(self, on_change: Callable[[], None], on_stop: Callable[[], None]) -> NoReturn:
        """Start every model, and keep them ready. The callbacks run on this thread.

        It raises KeyboardInterrupt once the requests have drained, or the error that ended a model.
        """
        try:
            for runner in self.runners:
                self.ensure_ready(runner)
            while True:
                with suppress(queue.Empty):  # A signal may reach another thread, and wake only that.
                    self._changes.get(timeout=0.25)
                    self._raise_failure()
                    on_change()
        except KeyboardInterrupt:
            on_stop()
            self._server.gateway.drain()
            raise
        finally:
            _stop(self.runners)

    def _note_change(self) -> None:
        self._changes.put(None)

    def _have_all_failed(self) -> bool:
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
