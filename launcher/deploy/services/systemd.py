"""A service as a systemd unit."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from launcher.causes import ExitCode
from launcher.deploy.services.definition import RESTART_SECONDS, ServiceDefinition, private_file
from launcher.errors import usage_error

PLAIN = re.compile(r"[\w@%+=:,./-]+", re.A)
NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f\x7f-\x9f]')
NO_PLAIN_PATH = re.compile(r"[\x00-\x1f\x7f-\x9f]|[ \\]$")  # Settings that take one path know no quotes.
NO_PROGRAM_PATH = re.compile(r"""["'\\$\x00-\x1f\x7f]""")
MOST_STARTS = 60  # in two hours: an outage of half an hour is outlasted


def path(service: ServiceDefinition) -> Path:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    folder = Path("/etc/systemd/system") if service.user else config / "systemd/user"
    return folder / f"{service.name}.service"


def text(service: ServiceDefinition) -> str:
    command = [*service.command]
    if NO_PROGRAM_PATH.search(command[0]):  # systemd takes such a path only as an argument.
        command = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
    description = " ".join(NEEDS_ESCAPE.sub(" ", service.description).split())
    lines = [
        "[Unit]",
        f"Description={description.replace('%', '%%')}",
        *(["Wants=network-online.target", "After=network-online.target"] if service.user else []),
        "StartLimitIntervalSec=2h",
        f"StartLimitBurst={MOST_STARTS}",
        "",
        "[Service]",
        "Type=notify",
        *([f"User={service.user}"] if service.user else []),
        f"WorkingDirectory=-{_plain(service.folder)}",
        *(f"Environment={_word(f'{name}={value}')}" for name, value in service.variables.items()),
        *([f"EnvironmentFile={_plain(_variables_file(service))}"] if service.withheld else []),
        f"ExecStart={' '.join(_word(word.replace('$', '$$')) for word in command)}",
        "# Stoker extends this while it downloads, builds and loads, under deadlines of its own.",
        "TimeoutStartSec=120",
        "Restart=on-failure",
        f"RestartSec={RESTART_SECONDS}",
        f"RestartPreventExitStatus={ExitCode.USAGE.value}",
        "# Only the launcher is asked to stop: it lets requests finish, and then ends the engine.",
        "KillMode=mixed",
        f"TimeoutStopSec={service.stop_seconds}",
        "# The launcher itself restarts an engine that ran out of memory.",
        "OOMPolicy=continue",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if service.user else 'default'}.target",
    ]
    return "\n".join(lines)


def notes(service: ServiceDefinition) -> Iterator[str]:
    if service.withheld:
        yield (
            f"These hold secrets, and are left out: {', '.join(service.withheld)}. Write each as NAME=value "
            f"in {_variables_file(service)}, which only you should be able to read."
        )


def commands(service: ServiceDefinition, printer: str) -> Iterator[str]:
    yield from service.commands_to_save(printer, path(service))
    if not service.user:
        yield "loginctl enable-linger"
    scope = [] if service.user else ["--user"]
    unit = path(service).name
    for step in (["daemon-reload"], ["enable", unit], ["restart", unit]):
        yield service.as_root(shlex.join(["systemctl", *scope, *step]))


def _variables_file(service: ServiceDefinition) -> Path:
    return private_file(service.name, "env")


def _word(word: str) -> str:
    """Quote a word as systemd.syntax(7) says. Inside quotes too, % begins a specifier."""
    word = word.replace("%", "%%")
    return word if PLAIN.fullmatch(word) else f'"{NEEDS_ESCAPE.sub(_escape, word)}"'


def _escape(found: re.Match[str]) -> str:
    return f"\\{found[0]}" if found[0] in '"\\' else f"\\u{ord(found[0]):04x}"


def _plain(folder: Path) -> str:
    if NO_PLAIN_PATH.search(str(folder)):
        raise usage_error(f"A unit cannot name the path {str(folder)!r}.", "Run this from another folder.")
    return str(folder).replace("%", "%%")
