"""A service as a property list for launchd, on macOS."""

import os
import plistlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from launcher.config import LAUNCHD_VARIABLE
from launcher.deploy.services.definition import RESTART_SECONDS, ServiceDefinition
from launcher.errors import usage_error
from launcher.process.logs import LOG_VARIABLE

NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def path(service: ServiceDefinition) -> Path:
    folder = Path("/Library/LaunchDaemons") if service.user else Path.home() / "Library/LaunchAgents"
    return folder / f"{service.name}.plist"


def text(service: ServiceDefinition) -> str:
    for word in (*service.command, *service.variables.values(), str(service.folder)):
        if NOT_IN_XML.search(word):
            raise usage_error(f"A property list cannot hold the control code in {word!r}.", "Remove it.")
    job = {
        "Label": service.name,
        **({"UserName": service.user} if service.user else {}),
        "ProgramArguments": list(service.command),
        "WorkingDirectory": str(service.folder),
        # launchd never shortens a log, so the launcher takes this one over, as it does when detached.
        "StandardErrorPath": str(_log(service)),
        "EnvironmentVariables": {
            **service.variables,
            LOG_VARIABLE: str(_log(service)),
            LAUNCHD_VARIABLE: "1",
        },
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ThrottleInterval": RESTART_SECONDS,
        "ExitTimeOut": service.stop_seconds,
        "ProcessType": "Interactive",  # Any other type has its CPU and disk throttled.
    }
    return plistlib.dumps(job, sort_keys=False).decode().rstrip()


def notes(service: ServiceDefinition) -> Iterator[str]:
    yield "launchd does not wait for readiness: `serve ps` and /readyz say when the model answers."
    if service.withheld:
        yield (
            f"These hold secrets, and are left out: {', '.join(service.withheld)}. Add them to "
            "EnvironmentVariables, after a `chmod 600` of the file."
        )


def commands(service: ServiceDefinition, printer: str) -> Iterator[str]:
    yield from service.commands_to_save(printer, path(service))
    yield f"mkdir -p {shlex.quote(str(_log(service).parent))}"
    domain = "system" if service.user else f"gui/{os.geteuid()}"
    yield service.as_root(shlex.join(["launchctl", "bootstrap", domain, str(path(service))]))


def _log(service: ServiceDefinition) -> Path:
    return service.home / "logs" / f"{service.name}.log"
