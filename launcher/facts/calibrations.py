"""Stores what earlier starts of a model showed about memory, for each engine and machine."""

import resource
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, product
from pathlib import Path

from launcher.files import digest, read_record, slug, write_record
from launcher.hardware.machine import Machine
from launcher.models.model import Model
from launcher.planning.calibration import Calibration
from launcher.planning.plan import Facts

FORMAT = 1
FOLDER = "measurements"
# What `ulimit` allows this process and its engines. Any of these can look like too little memory.
LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_MEMLOCK, resource.RLIMIT_STACK)


def with_calibrations(facts: Facts) -> Facts:
    """Add the stored calibrations, unless --force is given, and the limits that they depend on."""
    facts = replace(facts, process_limits=tuple(resource.getrlimit(kind)[0] for kind in LIMITS))
    if facts.settings.force:
        return facts
    calibrations = {}
    for model, backend in product(chain(facts.models, *facts.published), facts.backends):
        calibration = recall(facts.settings.home, model, facts.machine, backend.name)
        if calibration:
            calibrations[model.origin.identity, backend.name] = calibration
    return replace(facts, calibrations=calibrations)


def remember(home: Path, model: Model, machine: Machine, engine: str, calibration: Calibration) -> None:
    record = {"model": model.origin.name, "engine": engine, "machine": chips(machine)}
    record["source"] = model.origin.location
    with suppress(OSError):  # A full disk is no reason to stop a server.
        write_record(_path(home, model, machine, engine), FORMAT, record | asdict(calibration))


def recall(home: Path, model: Model, machine: Machine, engine: str) -> Calibration | None:
    record = read_record(_path(home, model, machine, engine), FORMAT) or {}
    values = {name: record.get(name) for name in Calibration.__dataclass_fields__ if name != "conditions"}
    numbers = {name: value for name, value in values.items() if type(value) is int and value > 0}
    if not numbers:
        return None
    return Calibration(**numbers, conditions=str(record.get("conditions") or ""))


def chips(machine: Machine) -> list[str]:
    devices = (*machine.accelerators, machine.host)
    return [*(f"{d.name}, {d.memory_total} bytes" for d in devices), *filter(None, [machine.driver])]


def _path(home: Path, model: Model, machine: Machine, engine: str) -> Path:
    key = digest(model.origin.identity, engine, chips(machine))
    return home / FOLDER / f"{slug(model.origin.name)}-{slug(engine)}-{key}.json"
