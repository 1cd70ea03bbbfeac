"""What `serve doctor` finds: the state of each engine, and what is wrong with the machine."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from launcher.backend.installs import find_damage
from launcher.errors import StokerError
from launcher.facts.sample_model import sample_plan
from launcher.hardware.machine import Machine, Problem
from launcher.planning.plan import Facts
from launcher.process.jit.locks import find_locks, known_roots
from launcher.units import GIB, dotted, size

DISK_FOR_AN_ENGINE = 10 * GIB


@dataclass(frozen=True)
class EngineState:
    backend: str
    state: str  # installed, damaged, installable or unusable
    detail: str


def engine_states(facts: Facts) -> Iterator[EngineState]:
    names = [backend.name for backend in facts.backends]
    for name in names + [broken.backend for broken in facts.broken_backends]:
        try:
            plan = sample_plan(name, facts)
        except StokerError as error:
            yield EngineState(name, "unusable", error.message)
            continue
        needs = plan.support.needs
        found = plan.environment
        if needs and not found:
            yield EngineState(name, "installable", f"{needs.summary}, about {size(needs.disk_bytes)}")
        elif found and found.folder and (damage := find_damage(found.folder)):
            yield EngineState(name, "damaged", damage)
        else:
            where = f", {found.executable}" if found else ""
            yield EngineState(name, "installed", f"on {plan.setup.device.kind}{where}")


def problems(facts: Facts, engines: Iterable[EngineState]) -> Iterator[Problem]:
    machine = facts.machine
    yield from machine.unusable
    for engine in engines:
        if engine.state == "damaged":
            message = f"The install of {engine.backend} is damaged: {engine.detail}."
            yield Problem("install-damaged", message, f"Run `serve install {engine.backend}`.")
    if any(device.kind == "cuda" for device in machine.accelerators):
        yield from _cuda_problems(machine)
    if len(machine.accelerators) > 1 and machine.shm is not None and machine.shm < GIB:
        message = f"/dev/shm has {size(machine.shm)}, too little for several devices."
        yield Problem("shm-too-small", message, "Start the container with --shm-size 1g.")
    if machine.disk_free is not None and machine.disk_free < DISK_FOR_AN_ENGINE:
        message = f"Only {size(machine.disk_free)} of disk is free for engines and prepared models."
        yield Problem("disk-full", message, "Free some space, or move STOKER_HOME.")
    for lock in () if machine.is_profile else find_locks(known_roots(facts.settings.home)):
        if lock.state == "stale":
            message = f"{lock.path} has no owner, and will hang a build."
            yield Problem("jit-lock-stale", message, "Run `serve locks --clean`.")
        elif lock.state == "unknown":
            message = f"The owner of {lock.path} cannot be seen."
            yield Problem("jit-lock-stale", message, "If nothing is building there, delete it.")


def _cuda_problems(machine: Machine) -> Iterator[Problem]:
    driver = machine.driver_cuda
    toolkit = machine.cuda_toolkit
    if driver < (13,) and machine.accelerators[0].capability >= (7, 5):
        message = f"The driver stops at CUDA {dotted(driver)}, so older releases of the engines are used."
        yield Problem("driver-too-old", message, machine.driver_update)
    if toolkit and not min(driver[0], 12) <= toolkit[0] <= driver[0]:
        message = f"CUDA toolkit {dotted(toolkit)} cannot build kernels for a CUDA {driver[0]} torch."
        package = "the WSL-Ubuntu package, which holds no driver" if machine.wsl else "NVIDIA's package"
        fix = f"Install toolkit {dotted(driver)} ({package}), and set CUDA_HOME."
        yield Problem("toolkit-mismatch", message, fix)
    if not machine.compiler or not machine.python_headers:
        lacking = "Python has no headers" if machine.compiler else "There is no C++ compiler"
        message = f"{lacking}, and the fast engines compile kernels."
        yield Problem("jit-build-failed", message, "Run `sudo apt install g++ python3-dev`.")
