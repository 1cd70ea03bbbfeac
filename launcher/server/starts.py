"""The start-up loop: plan, provision, start, and try a remedy if that fails or leaves doubt."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial

from launcher.errors import StokerError, during
from launcher.planning.plan import Plan
from launcher.provisioning.provisioner import Provisioner
from launcher.server import measurements
from launcher.server.engine import EngineProcess, running_engine
from launcher.server.head_start import taken_or_launched
from launcher.server.remedies import Remedies, after_doubt
from launcher.workspace import Workspace


@dataclass
class Starter:
    """Starts engines for one model, one at a time. Each runs until `stop_engine`."""

    provisioner: Provisioner
    loading: Callable[[Plan], AbstractContextManager[None]]  # gets the plan its memory, and its turn
    converting: Callable[[Plan], None]  # gets it the memory for its prepared copies
    on_log: Callable[[str], None]  # hears where each engine logs, before it is known to work
    key_names: Callable[[], tuple[str, ...]]  # of the API keys that are valid now
    _running: ExitStack = field(default_factory=ExitStack)

    def stop_engine(self) -> None:
        self._running.close()

    def first_start(self) -> EngineProcess:
        """Start the model, with remedies and other engines if that fails."""
        engine = self._with_fallback()
        if engine.doubt:
            engine = self._resolve_doubt(engine, engine.doubt)
        return self._accept(engine)

    def start_once(self) -> EngineProcess:
        """Plan and start a model that has started before, without remedies."""
        return self._accept(self._start(self.provisioner.plan_and_announce()))

    def _accept(self, engine: EngineProcess) -> EngineProcess:
        if engine.doubt and self.provisioner.facts.settings.strict:
            self.stop_engine()
            raise engine.doubt
        self.provisioner.forget_checks()
        return engine

    def _with_fallback(self) -> EngineProcess:
        remedies = Remedies()
        while True:
            plan = self.provisioner.plan_and_announce()
            try:
                return self._start(plan)
            except StokerError as error:
                next_step = remedies.after(error, self.provisioner.latest_plan, self.provisioner.facts)
                if not next_step:
                    raise
                self.provisioner.facts, intention = next_step
                warn(self.provisioner.workspace, error, intention)

    def _resolve_doubt(self, first: EngineProcess, failure: StokerError) -> EngineProcess:
        """Try other plans after a failed sanity check. If none passes, go back to the first."""
        facts = self.provisioner.facts
        remedies = list(after_doubt(failure, first.plan, facts))
        if not remedies:
            return first
        for changed, intention in remedies:
            warn(self.provisioner.workspace, failure, intention)
            self.provisioner.facts = changed
            try:
                engine = self._start(self.provisioner.plan_and_announce())
            except StokerError as error:
                failure = error
                continue
            if not engine.doubt:
                return engine
            failure = engine.doubt
        if facts.settings.strict:
            return first
        warn(self.provisioner.workspace, failure, f"Going back to {first.plan.describe()}.")
        self.provisioner.facts = facts
        return self._with_fallback()

    def _start(self, plan: Plan) -> EngineProcess:
        """Provision the plan and start its engine. Retries after repairing a damaged file of ours."""
        provisioner = self.provisioner
        while True:
            self.stop_engine()  # The one before may be doubtful, and still run.
            try:
                self.converting(plan)
                plan = provisioner.prepare(plan, with_engine=True)
                environment = provisioner.install_engine(plan)
                with during("start"), self.loading(plan):
                    launch = partial(taken_or_launched, key_names=self.key_names())
                    starting = running_engine(plan, environment, provisioner.workspace, self.on_log, launch)
                    engine = self._running.enter_context(starting)
            except StokerError as error:
                measurements.note_failure(error, provisioner.latest_plan)
                if not provisioner.repair(error):
                    raise
            else:
                # A damaged file can also fail the sanity check.
                if not engine.doubt or not provisioner.repair(engine.doubt):
                    return engine
            plan = provisioner.plan_and_announce()


def warn(workspace: Workspace, error: StokerError, intention: str) -> None:
    """Report a failure, and what is done about it."""
    workspace.reporter.warn(f"{with_evidence(error)}\n{intention}")


def with_evidence(error: StokerError) -> str:
    quoted = [f"  | {line}" for line in error.details.get("evidence", ())[:4]]
    return "\n".join([f"{error.message} [{error.cause}]", *quoted])
