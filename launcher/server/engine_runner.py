"""A model on an engine that we start: serving until the engine fails, or until the model is unloaded."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from launcher.errors import StokerError
from launcher.gateway.model_state import ModelState
from launcher.gateway.proxy import EngineProxy
from launcher.planning.fit import shares
from launcher.planning.plan import Facts, Plan
from launcher.process.other_load import OtherLoad
from launcher.provisioning.prepare import memory_to_convert
from launcher.provisioning.provisioner import Provisioner
from launcher.server import measurements
from launcher.server.cards import card_of
from launcher.server.engine import EngineProcess
from launcher.server.runner import ModelRunner, Ready, ServerContext
from launcher.server.speed_notes import SpeedNotes
from launcher.server.starts import Starter
from launcher.server.state.conversations import ConversationKeeper
from launcher.server.state.sleeper import Sleeper
from launcher.workspace import Workspace

BACK_OFF = (0.5, 2, 8)  # seconds after each failure in a row
RETRY_SECONDS = 60  # after any further one
STABLE_SECONDS = 300  # after this long, earlier failures are forgotten
ENGINE_LOGS_KEPT = len(BACK_OFF) + 1
SLEEPER_POLL_SECONDS = 0.05
GROWTH_SECONDS = 1  # after a request, in which the engine is measured again


class Unwanted(Exception):
    """Ends a wait for memory: every request that waited has left, or the sleeping engine must stop."""


class EngineRunner(ModelRunner):
    """Its subclasses decide when the model is loaded, with which plan, and what follows a failure."""

    def __init__(self, model: str, proxy: EngineProxy, server: ServerContext, workspace: Workspace) -> None:
        super().__init__(model, proxy, server, workspace)
        self._failures = 0  # in a row
        self._folders_in_use = ExitStack()  # which `serve cache --clean` and `serve rm` must leave alone
        self._starter: Starter | None = None
        self._engine: EngineProcess | None = None  # while it serves
        self._stops = 0  # of its engines, so far
        self._conversations = ConversationKeeper(proxy, server.saved_state, workspace)
        self._sleeper: Sleeper | None = None
        self._may_sleep = False  # after the latest unload
        self.ended.add_done_callback(lambda _: self._conversations.free_memory())

    @property
    def is_pinned(self) -> bool:
        return self.proxy.is_pinned

    def unload(self) -> None:
        """Return once the engine that runs or starts now has answered its requests, and has ended."""
        stops = self._stops
        while self._stops == stops and self.proxy.state in (ModelState.STARTING, ModelState.READY):
            if self.proxy.is_loaded:
                self.gateway.submit(self.proxy.request_unload()).result()
            self.workspace.pause(0.02)
        while self._stops == stops and (self.server.ledger.holds(self) or self._sleeper):
            if sleeper := self._sleeper:
                sleeper.must_end = True
            self.workspace.pause(0.02)

    def measure(self) -> shares.Amounts:
        engine = self._engine
        if engine is None or engine.plan.setup.device.kind != "cpu":
            return Counter()  # On a card, the ledger sees it in the free memory.
        return Counter({shares.HOST: engine.resident_bytes()})

    def raise_if_unwanted(self) -> None:
        self.workspace.raise_if_cancelled()
        if self._sleeper and self._sleeper.must_end:
            raise Unwanted

    def _new_starter(self, facts: Facts, announced: Plan | None = None) -> Starter:
        provisioner = Provisioner(facts, self.workspace, self._folders_in_use, announced)
        self._starter = Starter(
            provisioner,
            self._loading,
            self._make_room_to_convert,
            self._note_log,
            lambda: self.gateway.keyring.names,
        )
        return self._starter

    def _with_room(self, facts: Facts) -> Facts:
        """Fresh facts, with the memory of the models that would leave for this one."""
        machine = self.server.ledger.machine_for(self.proxy.name, facts.machine)
        return replace(facts, machine=shares.limited(machine, facts.share))

    @contextmanager
    def _loading(self, plan: Plan) -> Iterator[None]:
        with self._conversations.loading(), self.server.ledger.loading(self, plan):
            yield

    def _make_room_to_convert(self, plan: Plan) -> None:
        if needed := memory_to_convert(plan):
            self.server.ledger.reserve(self, plan, needed)

    def _note_memory(self, engine: EngineProcess, is_alone: bool) -> None:
        self.workspace.reporter.fact("Memory", measurements.note_start(engine, is_alone))

    def _serve(self, engine: EngineProcess) -> StokerError | None:
        """Serve until the engine fails, and return why; or until it is to be stopped for an unload."""
        if not self._conversations.restore(engine):
            self.gateway.run(self.proxy.stand_by(""))
            self.wanted.set()  # The requests wait on for another engine, which starts empty.
            return None
        self._engine = engine
        try:
            while not (error := self._answer_requests(engine)):
                if not self._sleep_until_wanted(engine):
                    self.server.ledger.settle(self)
                    self._conversations.save(engine)
                    return None
            self._conversations.note_failure()
            return error
        except CancelledError:
            self._conversations.save_for_next_server(engine)
            raise
        finally:
            self._engine = None

    def _answer_requests(self, engine: EngineProcess) -> StokerError | None:
        """Answer until the engine fails, and return why; or until the model is unloaded."""
        speeds = SpeedNotes(engine.plan, self.proxy.traffic.lone_replies, OtherLoad(engine.processes()))

        def is_done() -> bool:
            speeds.update()
            if self.proxy.idle_seconds < GROWTH_SECONDS:
                self.server.ledger.follow_growth()
            return self._try_to_unload()

        self.proxy.card = card_of(engine.plan)
        self._open(
            Ready(engine.plan, engine.process.pid, engine.doubt), engine.upstream, engine.plan.to_json()
        )
        since = self.server.clock.now()
        try:
            engine.watch(self.proxy.traffic, self._liveness(), is_done, self.woken)
        except StokerError as error:
            self._end_requests(error.message)
            measurements.note_failure(error, engine.plan)
            if self.server.clock.now() - since > STABLE_SECONDS:
                self._failures = 0
            return error
        finally:
            speeds.close()
        self._failures = 0
        return None

    def _sleep_until_wanted(self, engine: EngineProcess) -> bool:
        """Have the engine sleep in place of a stop, if it can. True once it is awake again."""
        ledger = self.server.ledger
        workspace = self.workspace  # New settings replace it, and need a new engine.
        if not (engine.launch.sleep and self._may_sleep):
            return False
        sleeper = Sleeper(engine, engine.launch.sleep, workspace)
        if not ledger.enlarge(self, sleeper.held()) or not sleeper.fall_asleep():
            return False
        self._sleeper = sleeper
        ledger.add_spare(sleeper)
        ledger.release(self)
        workspace.reporter.fact("Asleep", "its weights wait in main memory")
        self.server.on_change()
        while sleeper.can_wake and not self.wanted.wait(SLEEPER_POLL_SECONDS):
            pass
        workspace.raise_if_cancelled()
        if not sleeper.can_wake or self.workspace is not workspace:
            return False
        self._become(ModelState.STARTING)
        with suppress(Unwanted, StokerError), ledger.loading(self, engine.plan, sleeper):
            self._sleeper = None
            with workspace.reporter.stage("start", f"Waking {engine.plan.backend_name}"):
                if sleeper.wake():
                    return True
        self._become(ModelState.UNLOADED)
        return False

    def _end_requests(self, failure: str) -> None:
        """What happens to the model's requests when its engine has failed."""
        self._close(failure)

    def _try_to_unload(self) -> bool:
        why = self._reason_to_unload()
        if not why:
            if self.proxy.queue.is_held:
                self.gateway.run(self.proxy.stay_loaded())
            return False
        comes_back = self.proxy.must_restart and not self.proxy.must_unload
        # Who asks for an unload wants the memory.
        self._may_sleep = not (self.proxy.must_unload or comes_back)
        self.wanted.clear()  # The proxy sets it again if requests wait.
        if not self.gateway.run(self.proxy.unload()):
            return False
        if comes_back:
            self.wanted.set()
        when = "it is loaded again now" if comes_back else "the next request loads it"
        self.workspace.reporter.fact("Unloaded", f"{why}; {when}")
        return True

    def _reason_to_unload(self) -> str | None:
        if self.proxy.must_unload:
            return "on request"
        if self.proxy.must_restart:
            return "to keep the keys' caches apart"
        if self.proxy.is_expired:
            return f"after {self.proxy.idle_limit:g} s without a request"
        if self.server.ledger.must_leave(self):
            return "to make room for another model"
        return None

    def _stop_engine(self) -> None:
        if self._starter:
            self._starter.stop_engine()
        if self._sleeper:
            self.server.ledger.remove_spare(self._sleeper)
            self._sleeper = None
        self.server.ledger.release(self)
        self._stops += 1
        self.server.on_change()

    def _next_pause(self) -> float:
        """Count a failure, and return the seconds until the next try."""
        self._failures += 1
        return BACK_OFF[self._failures - 1] if self._failures <= len(BACK_OFF) else RETRY_SECONDS

    def _note_log(self, log: str) -> None:
        self.logs = (*self.logs, log)[-ENGINE_LOGS_KEPT:]
        self.server.on_change()
