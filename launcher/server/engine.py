"""Starts one engine process, waits for its first sane answer, and then watches it.

What needs aiohttp is imported where it is used, so that an engine can be launched before that slow import.
"""

import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoAnswer
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import psutil

from launcher import workers
from launcher.backend import Environment, Launch, Site
from launcher.errors import StokerError
from launcher.gateway.traffic import Traffic
from launcher.gateway.upstream import Upstream
from launcher.planning.plan import Plan
from launcher.process import probe
from launcher.process.failure import describe_exit, explain_failure, explain_last_words, fatal_signal
from launcher.process.jit.builders import Builder
from launcher.process.jit.repair import repair
from launcher.process.jit.watch import LockWatch
from launcher.process.kept import KeptProcess, Stopwatch
from launcher.process.serving_output import ServingOutput
from launcher.process.stacks import StackDumper
from launcher.process.watchdog import Watchdog
from launcher.report import Stage
from launcher.server.site import build_folder, engine_variables, open_site
from launcher.server.weights import overwritten, watch_weights
from launcher.workers.importing import package_root
from launcher.workspace import Workspace, in_use

if TYPE_CHECKING:
    from launcher.server.liveness import Liveness

HEALTH_EVERY = 2.0
UNWATCHED_SECONDS = 5.0
HEALTH_TIMEOUT = 5.0

T = TypeVar("T")
Launcher = Callable[[Plan, Environment, Workspace], AbstractContextManager["EngineProcess"]]


@contextmanager
def launched_engine(
    plan: Plan, environment: Environment, workspace: Workspace, key_names: tuple[str, ...] = ()
) -> Iterator["EngineProcess"]:
    """Yields an engine that has begun to load. On the way out, every process that it started is ended."""
    builds = build_folder(plan, environment)
    with ExitStack() as running:
        site = running.enter_context(open_site(plan, environment, workspace, key_names))
        builder = None
        if "torch" in environment.packages:
            builds.mkdir(parents=True, exist_ok=True)
            running.enter_context(in_use(builds))
            builder = running.enter_context(Builder(builds))
            with workspace.lock(builds / "repairing", "clearing dead build locks"):
                repair(builds, workspace.reporter, builder.is_disowned)
        engine = EngineProcess(plan, site, builds, builder, workspace)
        running.enter_context(engine.process)
        yield engine


@contextmanager
def running_engine(
    plan: Plan,
    environment: Environment,
    workspace: Workspace,
    on_log: Callable[[str], None],
    launch: Launcher = launched_engine,
) -> Iterator["EngineProcess"]:
    """Yields once the engine has generated."""
    with ExitStack() as running:
        with workspace.reporter.stage("start", f"Starting {plan.backend_name}") as stage:
            engine = running.enter_context(launch(plan, environment, workspace))
            on_log(str(engine.process.log))
            engine.await_ready(stage)
        engine.protect_prompts()
        yield engine


class EngineProcess:
    def __init__(
        self, plan: Plan, site: Site, builds: Path, builder: Builder | None, workspace: Workspace
    ) -> None:
        self.plan = plan
        self.site = site
        self.doubt: StokerError | None = None  # what it failed at in the sanity check
        self._builder = builder
        self._workspace = workspace
        self._settings = workspace.settings
        self.launch = launch = plan.launch(site)
        self._stacks = StackDumper(site.scratch / "stacks")
        self._locks = LockWatch(builds, workspace, self._stacks, builder)
        self._watchdog = Watchdog(self._outside)
        self._fatal: tuple[str, str] | None = None  # a line of its output, and its cause
        self._outside_root: psutil.Process | None = None
        backend_code = package_root(Path(inspect.getfile(type(plan.backend))))
        self._code = (site.environment.executable.parent.parent, workers.FOLDER.parent, backend_code)
        self._traffic: Traffic | None = None  # once it has clients
        self.upstream = _upstream(plan, site, launch)

        env = self._stacks.enabled_in({**engine_variables(plan, site, builds), **launch.env})
        plan.backend.before_start(plan.job, plan.support, plan.setup, site)
        self.process = KeptProcess(
            launch.command,
            env,
            log=workspace.new_log(f"{plan.backend_name}-{plan.name}"),
            on_line=self._on_line,
            cwd=site.scratch,
            stop_signal=launch.stop_signal,
            stop_seconds=launch.stop_seconds,
            cleanup=launch.cleanup,
        )

    def await_ready(self, stage: Stage) -> None:
        from launcher.gateway.tokens import read_tokenizer
        from launcher.server.sanity import generation as sanity
        from launcher.server.sanity.start_check import check_start

        if self._settings.is_follower:
            return  # Only the first node has a port; it answers once all the others have joined.
        if self.upstream.api.gets_rendered_chats and self.upstream.rules.tokenizer:
            probe.in_background(partial(read_tokenizer, self.upstream))  # Every chat will need it.
        while not self._await(probe.in_background(self._poll_health_while_starting), stage, "loading"):
            pass
        try:
            check = partial(check_start, self.plan, self.upstream)
            doubts = self._await(probe.in_background(check), stage, "first answer")
        except sanity.NotSane as failure:
            self._require_alive(wait=0.5)
            what = f"{self.plan.backend_name} started, but its first answer was not sane"
            raise explain_failure(what, self.process, failure.cause, [str(failure)]) from None
        if doubts:
            self._require_alive(wait=0)
            message = f"{self.plan.name} runs on {self.plan.backend_name}, but it may write nonsense."
            self.doubt = sanity.doubtful(message, doubts, log=str(self.process.log))

    def protect_prompts(self) -> None:
        """Keep clients' text out of the log from now on. A follower node never sees that text."""
        logs_prompts = self._settings.log_prompts or self._settings.is_follower
        self._output = ServingOutput(self.process.lines.copy(), self._code, logs_prompts)
        self.process.redact = self._output.redact

    def watch(
        self, traffic: Traffic, liveness: "Liveness", is_done: Callable[[], bool], woken: threading.Event
    ) -> None:
        """Return once `is_done`. Raise if the engine dies first, or stops working on its requests.

        Set `woken` to have `is_done` asked at once. Set it also after cancelling the workspace.
        """
        self._traffic = traffic
        clock = Stopwatch()
        unanswered = unhealthy = 0.0  # in seconds
        answers = traffic.answers
        health = probe.in_background(self._poll_health_while_serving)
        is_healthy = True
        while not is_done():
            woken.wait(0.25)
            woken.clear()
            self._workspace.raise_if_cancelled()
            if changed := self.upstream.weights.first_changed():  # First: it may be why the engine died.
                raise overwritten(changed)
            self._require_alive(wait=0)
            lap = clock.lap()
            unanswered += lap
            unhealthy += lap
            if health.done():
                is_healthy = health.result()
                if is_healthy:
                    unhealthy = 0.0
                health = probe.in_background(self._poll_health_while_serving)
                if self._builder:
                    self._builder.disown_others(self.process.members)
            if not self._settings.is_follower and liveness.is_broken(is_healthy):
                what = f"{self.plan.backend_name} runs, but answers only errors"
                raise self._explain(what, "engine-failed")
            if traffic.answers != answers:
                answers = traffic.answers
                unanswered = unhealthy = 0.0
            if not traffic.waiting:
                unanswered = 0.0
            silent_seconds = max(unanswered, unhealthy - HEALTH_EVERY)
            # Sampling processes slows a CPU engine, so a short wait is not sampled.
            if silent_seconds <= min(UNWATCHED_SECONDS, self._settings.stall_timeout / 10):
                self._watchdog.progress()
                continue
            self._watchdog.tick(self.process)
            self._require_progress()
            if silent_seconds > self._settings.start_timeout:  # A stuck GPU keeps a core spinning.
                raise self._stuck(f"was busy for {silent_seconds:.0f} s without an answer", "stalled")

    def processes(self) -> list[psutil.Process]:
        return [*self.process.members(), *self._outside()]

    def resident_bytes(self) -> int:
        total = 0
        for member in self.processes():
            with suppress(psutil.Error):
                total += member.memory_info().rss
        return total

    def _await(self, work: "Future[T]", stage: Stage, doing: str) -> T:
        while True:
            with suppress(NoAnswer):
                work.exception(0.1)
            self._workspace.raise_if_cancelled()
            self._require_alive(wait=0)
            self._watchdog.tick(self.process)
            stage.detail = "compiling kernels" if self._watchdog.is_building else doing
            self._locks.check(self.process, self._watchdog.idle_seconds)
            if self._locks.waiting_since is None:
                if self.plan.setup.nodes == 1:  # Waiting for other nodes looks just like a stall.
                    self._require_progress()
                if self._watchdog.working_seconds > self._settings.start_timeout:
                    raise self._stuck(
                        f"was not ready after {self._settings.start_timeout:g} s", "start-timeout"
                    )
            if self._fatal:
                line, cause = self._fatal
                what = f"{self.plan.backend_name} did not start as planned"
                raise explain_failure(what, self.process, cause, [line], diagnose=False)
            if work.done():
                return work.result()

    def _poll_health_while_starting(self) -> bool:
        started = time.monotonic()
        if self._is_healthy():
            return True
        # Poll slowly once the engine is idle, or its replies would count as progress.
        pause = 0.01 if self._watchdog.idle_seconds < 0.6 else 0.5
        time.sleep(max(0, pause + started - time.monotonic()))
        return False

    def _poll_health_while_serving(self) -> bool:
        time.sleep(HEALTH_EVERY / 2)
        return self._settings.is_follower or self._is_healthy()

    def _is_healthy(self) -> bool:
        from launcher.server import readiness

        return readiness.is_healthy(self.upstream, HEALTH_TIMEOUT)

    def _require_alive(self, wait: float) -> None:
        if (code := self.process.wait(wait)) is not None:
            error = self._explain(f"{self.plan.backend_name} {describe_exit(code)}", "engine-failed")
            if error.cause == "engine-failed" and fatal_signal(code) == signal.SIGKILL:
                error.fix = "If nobody killed it, memory ran out (see `dmesg`): try a shorter --context."
            raise error

    def _require_progress(self) -> None:
        if self._watchdog.idle_seconds > self._settings.stall_timeout:
            raise self._stuck(f"made no progress for {self._settings.stall_timeout:g} s", "stalled")

    def _stuck(self, how: str, cause: str) -> StokerError:
        return self._explain(f"{self.plan.backend_name} {how}", cause, self._stacks.where(self.process))

    def _explain(self, what: str, cause: str, evidence: Sequence[str] = ()) -> StokerError:
        if self._traffic is None:
            return explain_failure(what, self.process, cause, evidence)
        since = self._traffic.progress_time
        requests = self._traffic.recent_requests
        return explain_last_words(what, self.process, cause, evidence, self._output, since, requests)

    def _on_line(self, line: str) -> None:
        self._watchdog.note_line(line)
        self._workspace.reporter.engine_output(line)
        for text, cause in self.launch.fatal_output.items():
            if text in line:
                self._fatal = line, cause

    def _outside(self) -> list[psutil.Process]:
        """The engine's processes that are not our descendants, such as those in a container."""
        with suppress(psutil.Error, ValueError):
            if self.launch.pid_command and not self._outside_root:
                pid = int(probe.command_output(*self.launch.pid_command))
                self._outside_root = psutil.Process(pid) if pid else None
            if self._outside_root:
                return [self._outside_root, *self._outside_root.children(recursive=True)]
        return []


def _upstream(plan: Plan, site: Site, launch: Launch) -> Upstream:
    template = plan.recipe.template or plan.model.supplied_template
    turn_ends = template.stops if template else plan.model.chat_stops
    return Upstream(
        url=f"http://127.0.0.1:{site.port}",
        key=site.key,
        health=launch.health,
        model_name=launch.model_name or site.name,
        backend=plan.backend_name,
        api=launch.api or plan.api,
        chat_stops=(*turn_ends, *plan.model.presets.stops),
        context=plan.setup.context,
        vocabulary=plan.model.shape.vocabulary,
        takes_images=plan.model.vision,
        shows_tools=plan.model.shows_tools,
        reasoning=None if plan.backend.overrides(plan.job).has_own_template else plan.model.reasoning,
        parses_reasoning=launch.parses_reasoning,
        rules=site.rules,
        tokenizer=site.rules.tokenizer or site.model / "tokenizer.json",
        task=plan.model.task,
        pooling=plan.model.pooling,
        is_encoder_decoder=plan.model.is_encoder_decoder,
        weights=watch_weights(plan),
        key_names=site.key_names,
    )
