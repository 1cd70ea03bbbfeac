"""The start-up loop: plan, provision, start, and try a remedy if that fails or leaves doubt."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from launcher.errors import StokerError, during
from launcher.facts.gather import as_they_are_now
from launcher.planning.plan import Plan
from launcher.provisioning.provisioner import Provisioner
from launcher.server import measurements
from launcher.server.engine import Engine, running_engine
from launcher.server.remedies import Remedies, after_doubt


@dataclass
class Starter:
    """Starts engines for one model. Each runs until `running` closes."""

    provisioner: Provisioner
    running: ExitStack
    loading: Callable[[Plan], AbstractContextManager[None]]  # gets the plan its memory, and its turn
    on_log: Callable[[str], None]  # hears where each engine logs, before it is known to work

    def first_start(self) -> Engine:
        engine = self._with_fallback()
        if engine.doubt:
            engine = self._resolve_doubt(engine, engine.doubt)
        return self._accept(engine)

    def restart(self) -> Engine:
        self.provisioner.facts = as_they_are_now(self.provisioner.facts)
        return self._accept(self._start(self.provisioner.plan()))

    def warn(self, error: StokerError, intention: str) -> None:
        self.provisioner.workspace.reporter.warn(f"{with_evidence(error)}\n{intention}")

    def _accept(self, engine: Engine) -> Engine:
        if engine.doubt and self.provisioner.facts.settings.strict:
            self.running.close()
            raise engine.doubt
        self.provisioner.forget_checks()
        return engine

    def _with_fallback(self) -> Engine:
        remedies = Remedies()
        while True:
            plan = self.provisioner.plan()
            try:
                return self._start(plan)
            except StokerError as error:
                next_step = remedies.after(error, self.provisioner.latest_plan, self.provisioner.facts)
                if not next_step:
                    raise
                self.provisioner.facts, intention = next_step
                self.warn(error, intention)

    def _resolve_doubt(self, first: Engine, failure: StokerError) -> Engine:
        """Try other plans after a failed sanity check. If none passes, go back to the first."""
        facts = self.provisioner.facts
        remedies = list(after_doubt(failure, first.plan, facts))
        if not remedies:
            return first
        for changed, intention in remedies:
            self.warn(failure, intention)
            self.running.close()
            self.provisioner.facts = changed
            try:
                engine = self._start(self.provisioner.plan())
            except StokerError as error:
                failure = error
                continue
            if not engine.doubt:
                return engine
            failure = engine.doubt
        if facts.settings.strict:
            return first
        self.warn(failure, f"Going back to {first.plan.describe()}.")
        self.running.close()
        self.provisioner.facts = facts
        return self._with_fallback()

    def _start(self, plan: Plan) -> Engine:
        """Provision the plan and start its engine. Retries after repairing a damaged file of ours."""
        provisioner = self.provisioner
        while True:
            try:
                plan = provisioner.prepare(plan, with_engine=True)
                environment = provisioner.install_engine(plan)
                with during("start"), self.loading(plan):
                    starting = running_engine(plan, environment, provisioner.workspace, self.on_log)
                    engine = self.running.enter_context(starting)
            except StokerError as error:
                measurements.note_failure(error, provisioner.latest_plan)
                if not provisioner.repair(error):
                    raise
            else:
                with ExitStack() as doubtful:
                    doubtful.callback(self.running.close)
                    if not (engine.doubt and provisioner.repair(engine.doubt)):
                        doubtful.pop_all()
                        return engine
            plan = provisioner.plan()


def with_evidence(error: StokerError) -> str:
    quoted = [f"  | {line}" for line in error.details.get("evidence", ())[:4]]
    return "\n".join([f"{error.message} [{error.cause}]", *quoted])
