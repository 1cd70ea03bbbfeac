"""Gets everything that a plan needs onto the disk: the engine, the model, and its prepared copy."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from launcher.backend import Change, Environment, Job, Needs
from launcher.causes import Remedy, find_cause
from launcher.errors import StokerError, during
from launcher.facts.gather import after_download
from launcher.facts.published_copies import record_replacement
from launcher.models.origin import Origin
from launcher.planning.plan import Facts, Plan
from launcher.planning.planner import make_plan
from launcher.planning.published import MEMORY_CAUSES
from launcher.process.probe import in_background
from launcher.provisioning import repairs
from launcher.provisioning.download import (
    download,
    download_seconds_left,
    download_small_files,
    own_download_folder,
    record_revision,
)
from launcher.provisioning.float16_range import ExceedsFloat16
from launcher.provisioning.plan_messages import announce
from launcher.provisioning.prepare import found_changes, prepare
from launcher.units import GIB
from launcher.workspace import Workspace, in_use

UNLIMITED = 4096 * GIB
STOP_SECONDS = 5
# Hashing a model takes long, so it follows only the failures that a damaged file can cause.
SIGNS_OF_DAMAGE = """
    sanity-doubtful dtype-overflow weights-corrupt weights-missing config-invalid tokenizer-broken
    architecture-unsupported format-unsupported conversion-failed merge-failed engine-failed
""".split()
NO_SIGNS_OF_DAMAGE = (Remedy.LESS_MEMORY, Remedy.SHORTER_CONTEXT, Remedy.RETRY)


@dataclass
class Provisioner:
    """Adds each install and finding to `facts`. What it returns is marked as in use until `held` closes."""

    facts: Facts
    workspace: Workspace
    held: ExitStack
    announced: Plan | None = None  # the latest plan that the user was shown
    _provided: dict[Path, tuple[Environment, Needs]] = field(default_factory=dict)  # by executable
    _held_folders: set[tuple[Path, int]] = field(default_factory=set)
    _checked: set[object] = field(default_factory=set)  # for damage, which is done once

    def plan_and_announce(self) -> Plan:
        plan = make_plan(self.facts)
        is_only_model = not self.facts.share
        announce(plan, self.announced, self.workspace.reporter, with_machine=is_only_model)
        self.announced = plan
        return plan

    @property
    def latest_plan(self) -> Plan:
        return self.announced or self.plan_and_announce()

    def plan_for_preparing(self) -> Plan:
        """A plan for `serve prepare`. A downloaded model gets one even if this machine is too small."""
        try:
            return self.plan_and_announce()
        except StokerError as error:
            if error.cause not in MEMORY_CAUSES or not self.facts.models[-1].is_downloaded:
                raise
            self.workspace.reporter.warn(f"{error.message}\nPreparing it for a machine with more memory.")
        machine = self.facts.machine
        cards = tuple(
            replace(card, memory_total=UNLIMITED, memory_free=UNLIMITED) for card in machine.accelerators
        )
        larger = replace(machine, memory_total=UNLIMITED, memory_free=UNLIMITED, accelerators=cards)
        self.facts = replace(self.facts, machine=larger)
        return self.plan_and_announce()

    def prepare(self, plan: Plan, with_engine: bool = False) -> Plan:
        """Download and prepare the model. The plan may change, if the files show more than their headers."""
        record_replacement(self.workspace.settings.home, self.facts.models[0].origin, plan.model.origin)
        while True:
            if not all(part.model.is_downloaded for part in plan.parts):
                self._download(plan, with_engine)
                plan = self.plan_and_announce()
                continue
            for origin in _origins(plan):
                record_revision(origin, self.workspace)
                if folder := own_download_folder(origin, self.workspace.settings.home):
                    self._hold(folder)
            if with_engine:
                self.install_engine(plan)  # First, so that its torch can convert a pickle.
            if any(self._verify(part, part.model.origins) for part in plan.parts):
                plan = self.plan_and_announce()
                continue
            try:
                for part in plan.parts:
                    self._prepare_part(part)
            except ExceedsFloat16 as found:
                self.facts = self.facts.constrained(exceeds_float16=str(found))
                plan = self.plan_and_announce()
                continue
            changes = found_changes(plan)
            for change in changes:
                self.workspace.reporter.fact("Change", str(change))
            return replace(plan, changes=(*plan.changes, *changes))

    def install_engine(self, plan: Plan) -> Environment:
        return self.provide(plan.support.needs, plan.job) if plan.support.needs else Environment(Path())

    @during("install")
    def provide(self, needs: Needs, job: Job) -> Environment:
        """Find an install that meets the needs, or make one."""
        settings = self.workspace.settings
        environment = needs.pick(replace(job, environments=self.facts.environments))
        if not environment:
            if settings.no_install or settings.offline:
                message = f"This needs {needs.summary}, and installing is forbidden."
                fix = "Run it once without --no-install and --offline."
                raise StokerError("engine-not-installed", message, fix)
            environment = needs.install(self.workspace)
            self.facts = replace(self.facts, environments=(*self.facts.environments, environment))
        if environment.folder:
            self._hold(environment.folder)
        self._provided[environment.executable] = environment, needs
        return environment

    def repair(self, error: StokerError) -> bool:
        """After a failure, repair our own files. True if one was damaged, so that another try may work."""
        if error.phase not in ("prepare", "start") or find_cause(error.cause).remedy in NO_SIGNS_OF_DAMAGE:
            return False
        if self.repair_installs():
            return True
        return error.cause in SIGNS_OF_DAMAGE and any(map(self._repair_part, self.latest_plan.parts))

    def _repair_part(self, plan: Plan) -> bool:
        downloaded = [origin for origin in plan.model.origins if not origin.missing]
        unchecked = [origin for origin in downloaded if self._mark_checked(origin.identity)]
        is_repaired = self._verify(plan, unchecked, every_file=True)
        if plan.recipe.needs_copy and self._mark_checked(plan.model_folder):
            is_repaired |= repairs.discard_damaged_copy(plan.model_folder, self.workspace)
        return is_repaired

    def repair_installs(self) -> bool:
        """Install again any provided environment that is damaged. True if one was."""
        is_repaired = False
        for environment, needs in list(self._provided.values()):
            if not self._mark_checked(environment.executable):
                continue
            if new := repairs.repair_install(environment, needs, self.workspace):
                others = (found for found in self.facts.environments if found is not environment)
                self.facts = replace(self.facts, environments=(*others, new))
                is_repaired = True
        return is_repaired

    def forget_checks(self) -> None:
        """Let files be checked for damage again, after a start that succeeded."""
        self._checked.clear()

    def _verify(self, plan: Plan, origins: Iterable[Origin], every_file: bool = False) -> bool:
        """Whether a file was damaged, and has been fetched again."""
        has_changed = False
        for origin in origins:
            has_changed |= repairs.verify_download(origin, self.workspace, every_file)
        if has_changed:
            self.facts = after_download(self.facts, plan.model, was_repaired=True)
        return has_changed

    def _prepare_part(self, plan: Plan) -> None:
        if plan.recipe.needs_copy:
            repairs.discard_damaged_copy(plan.model_folder, self.workspace, only_if_written=True)
        prepare(plan, self.workspace, partial(self.provide, job=plan.job))
        self.facts = replace(self.facts, prepared=self.facts.prepared | {plan.model_folder.name})
        self._hold(plan.model_folder)

    def _hold(self, folder: Path) -> None:
        """Mark the folder as in use, once, however often the engine restarts."""
        identity = (folder, folder.stat().st_ino)
        if identity not in self._held_folders:
            self._held_folders.add(identity)
            self.held.enter_context(in_use(folder))

    def _mark_checked(self, subject: object) -> bool:
        """Returns True the first time."""
        is_new = subject not in self._checked
        self._checked.add(subject)
        return is_new

    def _install_all(self, plan: Plan) -> None:
        for needs in plan.to_install:
            self.provide(needs, plan.job)

    def _install_faster(self, plan: Plan, fetching: Future[None]) -> None:
        """Install `plan.faster` if the download leaves time for that. The next plan then takes it."""
        faster = plan.faster
        if not faster:
            return
        reporter = self.workspace.reporter
        seconds = download_seconds_left(_origins(plan), fetching, self.workspace)
        if seconds < faster.install.least_download_seconds:
            return
        why = f"the download takes another {seconds:.0f} s or so, which leaves time to install it"
        reporter.fact("Change", str(Change("engine", plan.backend_name, faster.backend_name, why)))
        try:
            self._install_all(faster)
        except StokerError as error:
            reporter.warn(f"{error.message}\nGoing on with {plan.backend_name}.")

    def _download(self, plan: Plan, with_engine: bool) -> None:
        """Download and install at the same time. Small files come first, since they can refuse a model."""
        parts = [part for part in plan.parts if not part.model.is_downloaded]
        weights = [
            (origin, download_small_files(part.model, origin, self.workspace, self.facts.settings.force))
            for part in parts
            for origin in part.model.origins
            if origin.missing
        ]
        background = replace(self.workspace, cancelled=threading.Event())
        installed = threading.Event()

        def fetch() -> None:
            try:
                for origin, names in weights:
                    download(origin, names, f"Downloading {origin.name}", background)
            except StokerError as error:
                if not installed.is_set():
                    background.reporter.warn(f"{error.message} Finishing the install before giving up.")
                raise

        fetching = in_background(fetch)
        try:
            if with_engine:
                self._install_all(plan)  # First: it shares the line, and the faster engine may need it too.
                self._install_faster(plan, fetching)
            installed.set()
            while not wait([fetching], 0.25).done:  # A signal may reach another thread, and wake only that.
                self.workspace.raise_if_cancelled()
            fetching.result()
        finally:
            background.cancelled.set()
            wait([fetching], STOP_SECONDS)
        for part in parts:
            self.facts = after_download(self.facts, part.model)


def _origins(plan: Plan) -> list[Origin]:
    return [origin for part in plan.parts for origin in part.model.origins]
