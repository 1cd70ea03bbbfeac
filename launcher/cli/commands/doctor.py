"""serve doctor, and serve profiles"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import Session, with_settings
from launcher.cli.output import labelled, show, show_table
from launcher.files import write_atomically
from launcher.units import dotted, size

if TYPE_CHECKING:
    from launcher.hardware.machine import Machine


@with_settings("profile", "engine_python")
def doctor(
    session: Session,
    save_profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the machine as a profile.")
    ] = None,
) -> None:
    """Show the machine, the state of each engine, and what is wrong."""
    from launcher.cli import checkup
    from launcher.facts.sample_model import sample_facts
    from launcher.hardware.profiles import to_toml

    facts = sample_facts(session.settings)
    engines = list(checkup.engine_states(facts))
    problems = list(checkup.problems(facts, engines))
    if save_profile:
        write_atomically(save_profile, to_toml(facts.machine))
        session.reporter.fact("Saved", f"{save_profile}; plan for it with --profile {save_profile}")

    def for_people() -> None:
        for label, text in _describe(facts.machine):
            show(labelled(label, text))
        show("\nEngines")
        show_table([(engine.backend, engine.state, engine.detail) for engine in engines], "  ")
        show("" if problems else "\nNothing is wrong.")
        for problem in problems:
            show(f"{labelled('Problem', problem.message)}\n{labelled('Fix', problem.fix)}")

    found = {"engines": list(map(asdict, engines)), "problems": list(map(asdict, problems))}
    session.answer({"machine": _to_json(facts.machine), **found}, for_people)


@with_settings()
def profiles(session: Session) -> None:
    """List the machines that --profile knows."""
    from launcher.hardware.profiles import built_in, load_profile

    machines = [load_profile(str(path)) for path in built_in().values()]
    rows = [(machine.name, machine.describe()) for machine in machines]
    session.answer({"profiles": list(map(_to_json, machines))}, lambda: show_table(rows))


def _to_json(machine: "Machine") -> dict[str, Any]:
    return {**asdict(machine), "cpu_flags": sorted(machine.cpu_flags)}


def _describe(machine: "Machine") -> list[tuple[str, str]]:
    def listed(**facts: object) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in facts.items() if value)

    shm, disk = (amount is not None and size(amount) for amount in (machine.shm, machine.disk_free))
    wsl = " under WSL2" if machine.wsl else ""
    lines = [
        ("System", f"{machine.os} {machine.arch}{wsl}, Python {dotted(machine.python)}"),
        ("CPU", f"{machine.cpu}, {machine.cores} cores ({' '.join(sorted(machine.cpu_flags))})"),
        ("Memory", f"{size(machine.memory_free)} of {size(machine.memory_total)} free"),
        ("Free", listed(disk=disk, shared_memory=shm)),
    ]
    for index, device in enumerate(machine.accelerators):
        bfloat16 = "bfloat16" if machine.has_bfloat16(device) else "no bfloat16"
        traits = [dotted(device.capability) or device.gfx, bfloat16]
        memory = f"{size(device.memory_free)} of {size(device.memory_total)} free"
        lines.append((f"Device {index}", f"{device.name} ({', '.join(filter(None, traits))}), {memory}"))
    driver = listed(version=machine.driver, for_CUDA=dotted(machine.driver_cuda), ROCm=dotted(machine.rocm))
    tools = listed(
        CUDA_toolkit=dotted(machine.cuda_toolkit),
        CANN=machine.cann,
        MindIE=machine.mindie,
        compiler="found" if machine.compiler else "missing",
        containers=machine.container_runtime or "none",
    )
    return [line for line in (*lines, ("Driver", driver), ("Tools", tools)) if line[1]]
