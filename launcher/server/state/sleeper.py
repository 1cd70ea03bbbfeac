"""An engine that sleeps while its model is unloaded, for as long as no other model needs its memory."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from launcher.backend import EngineRefusal, Sleep
from launcher.planning.fit.shares import HOST, Amounts, pool_of
from launcher.process import probe
from launcher.server.engine import EngineProcess
from launcher.server.sanity import generation as sanity
from launcher.server.state.calls import ENGINE_LOST, call_engine
from launcher.workspace import Workspace


class Sleeper:
    """One sleep of one engine. Other threads may ask it to end; its model's thread then stops the engine."""

    def __init__(self, engine: EngineProcess, sleep: Sleep, workspace: Workspace) -> None:
        self.engine = engine
        self.must_end = False
        self._sleep = sleep
        self._workspace = workspace
        self._timeout = workspace.settings.stall_timeout

    def held(self) -> Amounts:
        plan = self.engine.plan
        on_devices = Counter({pool_of(device): self._sleep.device_bytes for device in plan.setup.devices})
        return on_devices + Counter({HOST: plan.memory.host + self._sleep.host_bytes})

    def give_up(self, missing: Amounts) -> Amounts:
        self.must_end = True
        return self.held()

    @property
    def can_wake(self) -> bool:
        is_running = self.engine.process.wait(0) is None
        return is_running and not self.must_end and not self.engine.upstream.weights.have_changed()

    def fall_asleep(self) -> bool:
        return self._try("could not sleep", partial(self._call, self._sleep.sleep_route))

    def wake(self) -> bool:
        """True once the engine has generated as well as before."""
        return self._try("did not wake", self._wake)

    def _wake(self) -> None:
        self._call(self._sleep.wake_route)
        doubts = sanity.find_doubts(self.engine.upstream, self._timeout, needs_chat=False)
        if doubts and not self.engine.doubt:
            raise EngineRefusal(doubts[0])

    def _call(self, route: str) -> None:
        call_engine(self.engine.upstream, self._timeout, route, {})

    def _try(self, failure: str, step: Callable[[], None]) -> bool:
        work = probe.in_background(step)
        while not work.done():
            self._workspace.pause(0.02)
        try:
            work.result()
        except (EngineRefusal, sanity.NotSane, *ENGINE_LOST) as error:
            why = str(error) or type(error).__name__
            self._workspace.reporter.warn(
                f"{self.engine.plan.backend_name} {failure} ({why}), so it is stopped."
            )
            return False
        return True
