"""Starts and stops the candidates' engines, behind a gateway of their own and within a deadline."""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import psutil

from launcher.backend.api.request import Json
from launcher.errors import StokerError, during
from launcher.files import free_space
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.planning.fit import shares
from launcher.planning.fit.limit import room_beside_margins
from launcher.planning.plan import Plan
from launcher.provisioning.prepare import memory_to_convert
from launcher.provisioning.provisioner import Provisioner
from launcher.server.engine import EngineProcess, running_engine
from launcher.tuning import client
from launcher.tuning.candidates import Candidate
from launcher.tuning.gauge import Gauge
from launcher.tuning.search import OutOfTime, Unusable
from launcher.workspace import Workspace

LONGEST_START = 0.5  # of the time that is left: a long conversion must not cost all other candidates


@dataclass
class _Running:
    engine: EngineProcess
    name: str  # in the gateway
    resources: ExitStack
    seen_rounds: Counter[tuple[str, int]] = field(default_factory=Counter)


class Engines:
    """Requests take the way that a client's would. On the way out, all engines end."""

    def __init__(self, workspace: Workspace, first: Candidate, deadline: float) -> None:
        self._deadline = deadline
        self._first = first
        self._room = room_beside_margins(first.plan.job)
        self._key = secrets.token_urlsafe()
        private = {"host": "127.0.0.1", "port": 0, "api_key": self._key, "api_key_file": None}
        self._workspace = Workspace(
            workspace.settings.with_flags(**private, log_prompts=False), workspace.reporter
        )
        self._running: dict[Candidate, _Running] = {}
        self._start_seconds: dict[str, float] = {}  # of each engine's latest start
        self._starts = 0
        self._gateway = Gateway(self._workspace)

    def __enter__(self) -> "Engines":
        self._gateway.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as ending:
            ending.callback(self._gateway.__exit__)
            for candidate in self._running:
                ending.callback(self.stop, candidate)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def processes(self) -> list[psutil.Process]:
        return [process for running in self._running.values() for process in running.engine.processes()]

    def doubt(self, candidate: Candidate) -> StokerError | None:
        return self._running[candidate].engine.doubt

    def fit_together(self, candidates: Sequence[Candidate]) -> bool:
        return shares.taken_by_all(each.plan for each in candidates) <= self._room

    def ensure_running(self, candidate: Candidate, warm_up: Callable[[Candidate], None]) -> bool:
        """Start its engine, unless that runs. Returns whether it did. The warm-up shows its peak memory."""
        if candidate in self._running:
            return False
        plan = candidate.plan
        for other in list(self._running):
            if not can_start_beside(plan, [each.plan for each in self._running], self._room):
                self.stop(other)
        with Gauge(plan.job.machine, plan.to_json()) as gauge:
            self._start(candidate)
            gauge.pid = self._running[candidate].engine.process.pid
            warm_up(candidate)
            candidate.peak_bytes = max([candidate.peak_bytes or 0, *gauge.peaks()]) or None
        return True

    def stop(self, candidate: Candidate) -> None:
        if running := self._running.pop(candidate, None):
            running.resources.close()

    def seed(self, candidate: Candidate, workload: str, round_number: int) -> str:
        """A start for that round's prompts, which is not in this engine's cache."""
        seen = self._running[candidate].seen_rounds
        seen[workload, round_number] += 1
        return f"{round_number}.{seen[workload, round_number]}."

    def send(self, candidate: Candidate, bodies: list[Json], at_once: bool, limit: float) -> client.Timing:
        """Raises Unusable if it fails, or takes longer than `limit` seconds. A 4xx is left to the caller."""
        running = self._running[candidate]
        named = [body | {"model": running.name} for body in bodies]
        left = self.seconds_left
        if left <= 0:
            raise OutOfTime
        try:
            return client.send(self._gateway.url, named, min(left, limit), at_once, self._key)
        except TimeoutError:
            if left <= limit:
                raise OutOfTime from None
            raise Unusable(candidate, f"it gave no answer in {limit:.0f} s") from None
        except client.Refused as refusal:
            if refusal.status < 500:
                raise
            has_ended = running.engine.process.wait(0.5) is not None
            why = "its engine crashed" if has_ended else f"it failed a request ({refusal.without_message})"
            raise Unusable(candidate, f"{why}; see {running.engine.process.log}") from None

    def _start(self, candidate: Candidate) -> None:
        is_first = candidate is self._first
        engine_name = candidate.plan.backend_name
        if self.seconds_left < 1.5 * self._start_seconds.get(engine_name, 0):
            raise OutOfTime
        # One that has run before is needed again, whatever its start takes.
        limit = self.seconds_left * (1 if is_first or candidate.speeds else LONGEST_START)
        workspace = replace(self._workspace, cancelled=threading.Event())
        timer = threading.Timer(limit, workspace.cancelled.set)
        timer.daemon = True
        timer.start()
        try:
            with ExitStack() as resources:
                engine = self._run(candidate, workspace, resources)
                self._starts += 1
                apis = {backend.name: backend.api for backend in candidate.facts.backends}
                proxy = EngineProxy(f"candidate-{self._starts}", apis, workspace)
                self._gateway.add_model(proxy)
                resources.callback(self._gateway.remove_model, proxy)
                self._gateway.open(proxy, engine.upstream, engine.plan.to_json(), "ok")
                self._running[candidate] = _Running(engine, proxy.name, resources.pop_all())
        except CancelledError:
            if self.seconds_left < 1:
                raise OutOfTime from None
            raise Unusable(
                candidate, f"it was not ready in {limit:.0f} s; a larger --budget allows more"
            ) from None
        except StokerError as error:
            if is_first:
                raise
            raise Unusable(candidate, f"{error.message.rstrip('.')} [{error.cause}]") from None
        finally:
            timer.cancel()

    def _run(self, candidate: Candidate, workspace: Workspace, resources: ExitStack) -> EngineProcess:
        plan = candidate.plan
        if not plan.model_folder.exists() and plan.recipe.disk_bytes > free_space(workspace.settings.home):
            raise StokerError("disk-full", "The disk has no room for its prepared copy.")
        provisioner = Provisioner(candidate.facts, workspace, resources)
        plan = provisioner.prepare(plan, with_engine=True)
        environment = provisioner.install_engine(plan)
        began = time.monotonic()
        with during("start"):
            engine = resources.enter_context(running_engine(plan, environment, workspace, lambda _: None))
        self._start_seconds[plan.backend_name] = time.monotonic() - began
        return engine


def can_start_beside(plan: Plan, running: Iterable[Plan], room: shares.Amounts) -> bool:
    """A conversion ends before its engine starts, but it may need more memory than the engine."""
    needed = shares.taken_by(plan) | memory_to_convert(plan)
    return shares.taken_by_all(running) + needed <= room
