"""Gets everything that a plan needs onto the disk: the engine, the model, and its prepared copy."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from launcher.backend import Environment, Needs
from launcher.errors import StokerError, during
from launcher.models.inspect import inspect_model
from launcher.planning import replacements
from launcher.planning.plan import Facts, Plan
from launcher.planning.planner import make_plan
from launcher.planning.published import MEMORY_CAUSES
from launcher.provisioning.download import download
from launcher.provisioning.float16_range import ExceedsFloat16
from launcher.provisioning.prepare import Prepared, prepare
from launcher.units import GIB
from launcher.workspace import Workspace, in_use

UNLIMITED = 4096 * GIB


@dataclass
class Provisioner:
    """Adds each install and finding to `facts`. What it returns is marked as in use until `held` closes."""

    facts: Facts
    workspace: Workspace
    held: ExitStack
    _announced: Plan | None = None

    def plan(self) -> Plan:
        plan = make_plan(self.facts)
        self._announce(plan)
        return plan

    def plan_for_preparing(self) -> Plan:
        """A model that is here already can be repaired on a machine that is too small to serve it."""
        try:
            return self.plan()
        except StokerError as error:
            if error.cause not in MEMORY_CAUSES or self.facts.models[-1].origin.missing:
                raise
            self.workspace.reporter.warn(f"{error.message}\nPreparing it for a machine with more memory.")
        machine = self.facts.machine
        cards = tuple(
            replace(card, memory_total=UNLIMITED, memory_free=UNLIMITED) for card in machine.accelerators
        )
        larger = replace(machine, memory_total=UNLIMITED, memory_free=UNLIMITED, accelerators=cards)
        self.facts = replace(self.facts, machine=larger)
        return self.plan()

    def prepare(self, plan: Plan) -> tuple[Plan, Prepared]:
        """Download and prepare the model. The plan may change, if the files show more than their headers."""
        asked, taken = self.facts.models[0].origin, plan.model.origin
        if taken.repo != asked.repo:
            replacements.remember(self.workspace.settings.home, str(asked.repo), str(taken.repo))
        while True:
            if plan.model.origin.missing:
                download(plan.model.origin, self.workspace)
                self._after_download(plan)
                plan = self.plan()
                continue
            try:
                prepared = prepare(plan, self.workspace, partial(self.provide, plan=plan))
            except ExceedsFloat16 as found:
                self.facts = replace(
                    self.facts, past_failures=replace(self.facts.past_failures, exceeds_float16=str(found))
                )
                plan = self.plan()
                continue
            self.facts = replace(self.facts, prepared=self.facts.prepared | {prepared.path.name})
            self.held.enter_context(in_use(prepared.path))
            for change in prepared.found_changes:
                self.workspace.reporter.fact("Change", str(change))
            return replace(plan, changes=(*plan.changes, *prepared.found_changes)), prepared

    def install_engine(self, plan: Plan) -> Environment:
        return self.provide(plan.support.needs, plan) if plan.support.needs else Environment(Path())

    @during("install")
    def provide(self, needs: Needs, plan: Plan) -> Environment:
        settings = self.workspace.settings
        if not (environment := needs.pick(replace(plan.job, environments=self.facts.environments))):
            if settings.no_install or settings.offline:
                message = f"This needs {needs.summary}, and installing is forbidden."
                raise StokerError(
                    "engine-not-installed", message, "Run it once without --no-install and --offline."
                )
            environment = needs.install(self.workspace)
            self.facts = replace(self.facts, environments=(*self.facts.environments, environment))
        if environment.folder:
            self.held.enter_context(in_use(environment.folder))
        return environment

    def _after_download(self, plan: Plan) -> None:
        origin = plan.model.origin
        model = replace(plan.model, origin=replace(origin, missing=(), download_bytes=0))
        if plan.model.weights.estimated:
            pinned = self.facts.settings.changed(revision=origin.commit, offline=True)
            model = replace(inspect_model(str(origin.repo), pinned)[0], origin=model.origin)
        if origin.repo == self.facts.models[0].origin.repo:
            self.facts = replace(self.facts, models=(model,))
        else:  # The original stays, in case no engine starts with this copy.
            self.facts = replace(self.facts, published=((model,),))

    def _announce(self, plan: Plan) -> None:
        """Says what is new since the last plan."""
        reporter, last, self._announced = self.workspace.reporter, self._announced, plan
        if last is None:
            reporter.fact("Machine", plan.job.machine.describe())
            for problem in plan.job.machine.unusable:
                reporter.warn(f"{problem.message} {problem.fix}")
            reporter.fact("Model", plan.model.describe())
        if last is None or last.describe() != plan.describe():
            reporter.fact("Engine", f"{plan.describe()} ({plan.reason})")
        if last is None or last.describe_capacity() != plan.describe_capacity():
            reporter.fact("Capacity", plan.describe_capacity())
        for warning in plan.warnings if last is None else ():
            reporter.warn(warning)
        for change in plan.changes:
            if last is None or change not in last.changes:
                reporter.fact("Change", str(change))
        for advice in plan.advice if last is None else ():
            reporter.fact("Tip", advice)
