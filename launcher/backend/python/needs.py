"""The Python environment that an engine needs: choosing one that exists, or installing it."""

import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from launcher.backend.installs import install_once
from launcher.backend.job import Environment, Job
from launcher.backend.python.discovery import from_record
from launcher.backend.python.installer import make_venv
from launcher.backend.python.pins import pins_of
from launcher.backend.python.torch_builds import TORCH_BYTES, TorchBuild, choose_torch
from launcher.files import digest
from launcher.hardware.ascend import with_ascend_variables
from launcher.hardware.machine import DeviceKind, Machine
from launcher.process.kept import worker_command
from launcher.process.task import run_task
from launcher.units import MIB, Version, dotted, size
from launcher.workspace import Workspace

_parse_pin = cache(Requirement)  # Planning several models asks for the same pins thousands of times.


@dataclass(frozen=True)
class PythonNeeds:
    """`Needs` for a Python engine. If its requirements name torch, it gets the build for the job's device."""

    engine: str  # the first extra, which names the folder
    pins: tuple[str, ...]  # what Stoker installs, besides the build of torch
    accepts: tuple[str, ...]  # what an environment of the user's must have
    torch: TorchBuild | None
    python: Version
    check_on: DeviceKind | None  # the device that torch must compute on; None for a profile, or without torch
    extra_bytes: int = 300 * MIB  # on disk, besides torch
    any_device: bool = False  # True: an environment that was built for any device will do
    cuda_major: int | None = None  # the major version of CUDA that its torch must be built for
    chosen: Environment | None = field(default=None, compare=False)  # the one that --engine-python names

    @classmethod
    def from_extras(
        cls,
        job: Job,
        extras: tuple[str, ...],
        accepts: tuple[str, ...],
        extra_bytes: int = 300 * MIB,
        distribution: str = "stoker",
    ) -> "PythonNeeds":
        """Install the requirements of a distribution's `extras`, unless an environment meets `accepts`."""

        def requirements(python: Version) -> list[Requirement]:
            return [_parse_pin(pin) for extra in extras for pin in pins_of(extra, python, distribution)]

        python = job.machine.python
        if job.settings.engine_python:
            return cls(extras[0], (), accepts, None, python, None, chosen=_check_named(job, accepts))
        torch = None
        ranges = [str(pin.specifier) for pin in requirements(python) if pin.name == "torch"]
        if ranges:
            torch = choose_torch(job, SpecifierSet(",".join(ranges)))
        python = min(python, torch.newest_python) if torch else python
        pins = sorted({str(pin) for pin in requirements(python) if not (torch and pin.name == "torch")})
        pins += torch.companions if torch else ()
        check_on = job.device.kind if ranges and not job.machine.is_profile else None
        return cls(extras[0], tuple(pins), accepts, torch, python, check_on, extra_bytes, not ranges)

    @classmethod
    def for_tool(
        cls, job: Job, extra: str, accepts: tuple[str, ...], distribution: str = "stoker"
    ) -> "PythonNeeds":
        """The needs of a tool, such as a converter. It runs on this CPU, and ignores --engine-python."""
        on_mac = sys.platform == "darwin"
        machine = replace(job.machine, os="macos" if on_mac else "linux", python=Machine.python)
        settings = job.settings.with_flags(engine_python=None)
        job = replace(job, machine=machine, devices=(machine.host,), settings=settings)
        return replace(cls.from_extras(job, (extra,), accepts, distribution=distribution), any_device=True)

    @property
    def summary(self) -> str:
        exact = [pin for pin in self.pins if "==" in pin and not pin.startswith("accelerate")] or self.pins
        return ", ".join(str(part).replace("==", " ") for part in (*exact, self.torch) if part)

    @property
    def all_pins(self) -> tuple[str, ...]:
        return (f"torch=={self.torch.version}", *self.pins) if self.torch else self.pins

    @property
    def disk_bytes(self) -> int:
        return self.extra_bytes + (TORCH_BYTES[self.torch.kind] if self.torch else 0)

    def future_executable(self, home: Path) -> Path:
        build = self.torch and (self.torch.version, self.torch.kind, self.torch.index)
        return home / "engines" / f"{self.engine}-{digest(self.pins, build, self.python)}" / "bin/python"

    def pick(self, job: Job) -> Environment | None:
        usable = [
            found
            for found in job.environments
            if self._has_packages(found)
            and (self.any_device or _runs_on(found, job))
            and (self.cuda_major is None or found.cuda[:1] == (self.cuda_major,))
        ]
        return self.chosen or min(usable, key=lambda found: len(found.pins or ()), default=None)

    def install(self, workspace: Workspace) -> Environment:
        python = self.future_executable(workspace.settings.home)
        folder = python.parents[1]
        title = f"Installing {self.summary}, about {size(self.disk_bytes)}"

        def fill() -> dict[str, Any]:
            with workspace.reporter.stage("install", title) as stage:
                make_venv(folder, self.pins, workspace, stage, self.python, self.torch)
                stage.detail = "checking that it computes"
                check = (*worker_command(python, "check_device"), *filter(None, [self.check_on]))
                check = with_ascend_variables(check) if self.check_on == "npu" else check
                found = run_task(check, workspace, stage, env={"PYTHONPATH": ""})  # Only its own packages.
                return {**found, "executable": "bin/python", "pins": self.pins}

        return from_record(python, install_once(folder, workspace, fill), folder)

    def _has_packages(self, environment: Environment) -> bool:
        if environment.pins is not None:
            return set(self.pins) <= set(environment.pins)
        return bool(self.accepts) and all(_satisfies(environment, Requirement(pin)) for pin in self.accepts)


def _check_named(job: Job, accepts: tuple[str, ...]) -> Environment:
    """Check the --engine-python environment. The user chose its versions, so any version will do."""
    named = job.named_environment
    assert named is not None
    names = [Requirement(wanted).name for wanted in accepts]
    if absent := [name for name in names if canonicalize_name(name) not in named.packages]:
        fix = f"Run `{named.executable} -m pip install {' '.join(absent)}`, or leave out --engine-python."
        job.predict_failure("engine-not-installed", f"{named.executable} lacks {', '.join(absent)}.", fix)
    if "torch" in named.packages and not _runs_on(named, job):
        built = f"CUDA {dotted(named.cuda)}" if named.cuda else named.accelerator
        message = f"The torch of {named.executable} is built for {built}, not for this {job.device.name}."
        job.predict_failure("device-not-visible", message, "Leave out --engine-python.")
    return named


def _runs_on(environment: Environment, job: Job) -> bool:
    kind = job.device.kind
    fits_driver = kind != "cuda" or environment.cuda[:1] <= job.machine.driver_cuda[:1]
    is_dropped = kind == "cuda" and environment.cuda >= (13,) and job.device.capability < (7, 5)
    return kind in ("cpu", environment.accelerator) and fits_driver and not is_dropped


def _satisfies(environment: Environment, requirement: Requirement) -> bool:
    version = environment.packages.get(canonicalize_name(requirement.name))
    return version is not None and requirement.specifier.contains(version, prereleases=True)
