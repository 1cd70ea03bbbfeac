"""Stores what this machine showed about a model's speed: the tuner's choices, and measured speeds."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from launcher.config import Settings
from launcher.facts.calibrations import chips
from launcher.files import digest, read_record, slug, write_record
from launcher.hardware.machine import Machine
from launcher.models.model import Model
from launcher.planning.measured import FEWEST_SAMPLES, measurement_of
from launcher.planning.plan import Facts, Plan
from launcher.planning.speed import MeasuredSpeed
from launcher.planning.tuning import TUNABLE, Tuning

FORMAT = 1
TUNINGS = "tunings"
SPEEDS = "speeds"
SAMPLES_KEPT = 15


def with_learned(facts: Facts) -> Facts:
    """Add the stored tunings and speeds of the models. A damaged file counts as none."""
    tunings: list[Tuning] = []
    speeds: list[MeasuredSpeed] = []
    for model in chain(facts.models, *facts.published):
        folders = (_folder(kind, facts.settings.home, model, facts.machine) for kind in (TUNINGS, SPEEDS))
        tuning_files, speed_files = (_files_in(folder) for folder in folders)
        tunings += filter(None, map(_read_tuning, tuning_files))
        speeds += filter(None, map(_read_speed, speed_files))
    tunings.sort(key=lambda tuning: tuning.time, reverse=True)
    return replace(facts, tunings=tuple(tunings), speeds=tuple(speeds))


def remember_tuning(plan: Plan, tuning: Tuning) -> None:
    _write(_path(TUNINGS, plan, tuning.question), plan, asdict(tuning))


def remember_speeds(plan: Plan, samples: Sequence[float], replaces_earlier: bool = False) -> None:
    """Add tokens a second that single clients got. Only the latest are kept. Too few replace nothing."""
    speed = measurement_of(plan, ())
    path = _path(SPEEDS, plan, speed.setup)
    earlier = None if replaces_earlier and len(samples) >= FEWEST_SAMPLES else _read_speed(path)
    every = [*(earlier.samples if earlier else ()), *(float(f"{sample:.4g}") for sample in samples)]
    with suppress(OSError):  # A full disk is no reason to stop a server.
        _write(path, plan, asdict(replace(speed, samples=tuple(every[-SAMPLES_KEPT:]))))


def _read_tuning(path: Path) -> Tuning | None:
    with suppress(ValidationError, ValueError, OverflowError, OSError):
        tuning = TypeAdapter(Tuning).validate_python(_read(path))
        Settings.model_validate(tuning.choice.flags)
        time.localtime(tuning.time)
        if tuning.choice.flags.keys() <= set(TUNABLE) and all(map(str.isalnum, tuning.choice.knobs.values())):
            return tuning
    return None


def _read_speed(path: Path) -> MeasuredSpeed | None:
    with suppress(ValidationError):
        speed = TypeAdapter(MeasuredSpeed).validate_python(_read(path))
        if all(0 < rate < math.inf for rate in (*speed.samples, speed.estimate or 1)):
            return speed
    return None


def _read(path: Path) -> dict[str, Any] | None:
    """A record, unless its engine has since been replaced in the same place."""
    record = read_record(path, FORMAT)
    if record and record.get("executable_time") == _modified(str(record.get("executable"))):
        return record
    return None


def _modified(executable: str) -> int | None:
    with suppress(OSError, ValueError):
        return int(os.stat(executable).st_mtime)
    return None


def _write(path: Path, plan: Plan, fields: dict[str, Any]) -> None:
    executable = str(plan.environment.executable) if plan.environment else ""
    about = {"model": plan.model.origin.name, "plan": plan.describe()}
    about["source"] = plan.model.origin.location
    engine = {"executable": executable, "executable_time": _modified(executable)}
    write_record(path, FORMAT, {**about, **engine, **fields})


def _files_in(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from sorted(folder.glob("*.json"))


def _path(kind: str, plan: Plan, name: str) -> Path:
    return _folder(kind, plan.job.settings.home, plan.model, plan.job.machine) / f"{name}.json"


def _folder(kind: str, home: Path, model: Model, machine: Machine) -> Path:
    key = digest(model.origin.identity, chips(machine), machine.cores)
    return home / kind / f"{slug(model.origin.name)}-{key}"
