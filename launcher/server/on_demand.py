"""A model that is loaded when a request asks for it, with the plan that it would get alone."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from launcher.backend.api import HttpError
from launcher.config import Settings
from launcher.config.model_list import ListedModel
from launcher.errors import StokerError, during, some_of
from launcher.facts.gather import gather_facts, gather_with_own_settings
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.planning.plan import Constraints, Facts, Plan
from launcher.planning.planner import make_plan
from launcher.planning.published import MEMORY_CAUSES
from launcher.server import weights
from launcher.server.cards import card_of
from launcher.server.engine import EngineProcess
from launcher.server.engine_runner import EngineRunner, Unwanted
from launcher.server.model_watch import ModelWatch
from launcher.server.runner import ServerContext
from launcher.server.starts import warn
from launcher.workspace import Workspace

# In place of messages about --offline, which keeps a request from the network, and is not the user's flag.
OFFLINE_MESSAGES = {
    "engine-not-installed": "No engine that can run it is installed.",
    "hub-unreachable": "Not all of its files are on this machine.",
}


class _PlanOutdated(Exception):
    """Less memory is free than when the plan was made."""


@dataclass
class _Findings:
    """What reading and loading a model have shown. They hold only for these settings and files."""

    listed: ListedModel
    files: ModelWatch | None = None  # from just before they were first read
    settings: Settings | None = None  # those that suit the model
    constraints: Constraints | None = None  # with which its latest load succeeded
    is_described: bool = False


@contextmanager
def _only_its_own_failure() -> Iterator[None]:
    """Nobody chose the files of a discovered model, so a bug that they meet must not end the server."""
    try:
        with during("plan"):
            yield
    except (StokerError, CancelledError, Unwanted, _PlanOutdated):
        raise
    except Exception as bug:
        fix = "This is a bug. `serve plan MODEL` shows where."
        raise StokerError("config-invalid", f"Stoker failed on it: {bug!r}.", fix) from bug


class OnDemandRunner(EngineRunner):
    """It works offline, so that no request starts a download or an install."""

    def __init__(
        self, listed: ListedModel, proxy: EngineProxy, server: ServerContext, workspace: Workspace
    ) -> None:
        super().__init__(listed.model, proxy, server, workspace)
        self._describing = threading.Lock()
        self._announced: Plan | None = None
        self.use_settings(listed)

    def use_settings(self, listed: ListedModel) -> None:
        """They apply from the next load on. What earlier loads showed is forgotten."""
        self._findings = _Findings(listed)  # A load that is under way keeps the old ones to itself.
        self.workspace = replace(self.workspace, settings=listed.settings.with_flags(offline=True))
        self.proxy.use_settings(listed.settings)
        self.failure: StokerError | None = None  # of its latest load
        self._failures = 0
        self._retry_time = 0.0

    @property
    def listed(self) -> ListedModel:
        return self._findings.listed

    @property
    def may_need_describing(self) -> bool:
        """A model that is loading or loaded keeps the description of the files that it was loaded from."""
        return not self._findings.is_described or self.proxy.is_at_rest

    def have_files_changed(self) -> bool:
        files = self._findings.files
        return files is not None and files.has_changed()

    @property
    def has_started(self) -> bool:
        return True

    def note_provided(self, plan: Plan) -> None:
        """A command has put the model on the disk, and has shown this plan."""
        self._announced = plan
        self.gateway.run(self.proxy.forget_model())
        self.proxy.task = plan.task
        self.proxy.card = card_of(plan)
        self._findings.files = ModelWatch(self.listed)
        self._findings.is_described = True
        self.server.on_change()

    def describe(self) -> bool:
        """Read and plan the model, and give it a card if it can run. False if these files had been read."""
        with self._describing:
            if self.proxy.is_at_rest and self.have_files_changed():
                self.use_settings(self.listed)
                self.gateway.run(self.proxy.forget_model())
            findings = self._findings
            if findings.is_described:
                return False
            with suppress(StokerError), _only_its_own_failure():
                self.proxy.card = card_of(make_plan(self._with_room(self._read(findings))))
            findings.is_described = True
            return True

    def raise_if_unwanted(self) -> None:
        super().raise_if_unwanted()
        if not self.proxy.queue.waiting:
            raise Unwanted

    def run(self) -> None:
        while True:
            self.wanted.clear()
            if not self.proxy.queue.waiting:
                self._wait_until_wanted()
                continue
            try:
                self._load_and_serve()
            finally:
                self._stop_engine()

    def _stop_engine(self) -> None:
        """An unloaded model uses none of its files, so `serve rm` may remove them."""
        if self._starter:
            self._starter.stop_engine()
        self._folders_in_use.close()
        super()._stop_engine()

    def _load_and_serve(self) -> None:
        if self.failure and self.server.clock.now() < self._retry_time:
            self._refuse_waiting(self.failure)
            return
        self._become(ModelState.STARTING)
        try:
            engine = self._load()
        except Unwanted:
            self._become(ModelState.UNLOADED)
            return
        except StokerError as error:
            self._stop_engine()
            self._note_failed_load(error)
            return
        self.failure = None
        with during("serve"):
            crash = self._serve(engine)
        if crash:
            self.proxy.metrics.restarts.inc()
            warn(self.workspace, crash, "The next request loads it again.")
            if crash.cause == weights.CAUSE:
                self._findings = _Findings(self.listed)

    def _load(self) -> EngineProcess:
        while True:
            with suppress(_PlanOutdated), _only_its_own_failure():
                return self._plan_and_start()
            self._stop_engine()

    def _plan_and_start(self) -> EngineProcess:
        """Read it all again: the model, the engines and the free memory may have changed."""
        findings = self._findings
        constraints = findings.constraints
        findings.constraints = None  # If this start fails, the next has remedies again.
        facts = replace(self._with_room(self._read(findings)), constraints=constraints or Constraints())
        starter = self._new_starter(facts, self._announced)
        try:
            engine = starter.start_once() if constraints else starter.first_start()
        except (Unwanted, _PlanOutdated):
            findings.constraints = constraints
            raise
        if not constraints:
            self._note_memory(engine, self.server.ledger.is_alone(self))
        findings.constraints = starter.provisioner.facts.constraints
        findings.is_described = True
        self._announced = engine.plan
        return engine

    def _read(self, findings: _Findings) -> Facts:
        listed = findings.listed
        if findings.settings:
            return gather_facts(listed.model, findings.settings, to_run=True)
        findings.files = findings.files or ModelWatch(listed)
        facts = gather_with_own_settings(listed.with_flags(offline=True))
        findings.settings = facts.settings
        self.proxy.task = facts.models[0].task
        return facts

    @contextmanager
    def _loading(self, plan: Plan) -> Iterator[None]:
        with super()._loading(plan):
            if not self.server.ledger.has_room_for(self, plan):
                raise _PlanOutdated
            yield

    def _end_requests(self, failure: str) -> None:
        self.gateway.run(self.proxy.stand_by(failure))

    def _note_failed_load(self, error: StokerError) -> None:
        """A failed start has cost other models their place, so the next has to wait. A refusal is free."""
        self.failure = self._reworded(error)
        self._findings.settings = None
        pause = 0 if error.phase == "plan" else self._next_pause()
        self._retry_time = self.server.clock.now() + pause
        warn(self.workspace, self.failure, f"Only its own requests fail. {self.failure.fix}")
        self._refuse_waiting(self.failure)

    def _refuse_waiting(self, error: StokerError) -> None:
        status = 404 if error.cause == "model-not-found" else 500
        message = f"{self.proxy.name} could not be loaded: {error.message} {error.fix}"
        self.gateway.run(self.proxy.fail_load(HttpError(status, message, error.cause, "model")))

    def _reworded(self, error: StokerError) -> StokerError:
        if not self.listed.settings.offline:
            error.commands = [command.replace(" --offline", "") for command in error.commands]
            if error.cause in OFFLINE_MESSAGES or "without --offline" in error.fix:
                error.message = OFFLINE_MESSAGES.get(error.cause, error.message)
                error.fix = f"A request starts no download or install: run `serve load {self.listed.model}`."
            error.fix = error.fix.replace(" --offline", "")
        pinned = self.server.ledger.pinned_names()
        if error.cause in MEMORY_CAUSES and pinned:
            error.fix = (
                f"`serve unload` frees the memory of {some_of(pinned)}, which does not leave by itself."
            )
        return error
