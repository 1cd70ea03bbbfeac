"""The Python environments that exist: the one the user named, the launcher's own, and the ones we made."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.backend.installs import finished_installs
from launcher.backend.job import Environment
from launcher.config import Settings
from launcher.errors import usage_error
from launcher.process import probe
from launcher.process.kept import worker_command
from launcher.workers import describe


def find_environments(settings: Settings) -> Iterator[Environment]:
    if settings.engine_python:
        if not (named := describe_python(settings.engine_python)):
            message = f"--engine-python {settings.engine_python} is not a working Python 3.10 or later."
            raise usage_error(message, "Give the path of the interpreter, such as my-env/bin/python.")
        yield named
    yield from_record(Path(sys.executable), describe.describe())
    for folder, record in finished_installs(settings, "*"):
        if "python" in record["packages"]:
            yield from_record(folder / record["executable"], record, folder)


def from_record(python: Path, record: dict[str, Any], folder: Path | None = None) -> Environment:
    pins = tuple(record["pins"]) if folder else None
    return Environment(python, record["packages"], record["accelerator"], tuple(record["cuda"]), pins, folder)


def describe_python(python: Path) -> Environment | None:
    try:
        output = probe.run(*worker_command(python, "describe"))
        return from_record(python, json.loads(output.splitlines()[-1]))
    except (probe.ProbeFailed, ValueError, LookupError, TypeError):
        return None
