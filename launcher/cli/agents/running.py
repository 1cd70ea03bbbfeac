"""Runs an agent on our terminal, as if the user had started it."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from urllib.parse import urlsplit

from launcher.cli.agents.agent import Agent, Endpoint
from launcher.errors import StokerError
from launcher.report import Reporter

FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
PASSED_ON = (*FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run_agent(
    agent: Agent, program: str, endpoint: Endpoint, arguments: Sequence[str], reporter: Reporter
) -> int:
    """Return the agent's exit code, as a shell would give it."""
    with tempfile.TemporaryDirectory(prefix="stoker-launch-") as folder:
        setup = agent.set_up(endpoint, Path(folder))
        if setup.note:
            reporter.fact("Note", setup.note)
        variables = {**os.environ, **_without_proxy(endpoint.url), **setup.variables}
        env = {name: value for name, value in variables.items() if value is not None}
        code = _run([program, *setup.arguments, *arguments], env)
    return code if code >= 0 else 128 - code


def _run(command: Sequence[str], env: Mapping[str, str]) -> int:
    try:
        process = subprocess.Popen(command, env=env)
    except OSError as error:
        message = f"Cannot run {command[0]}: {error.strerror}."
        raise StokerError("agent-not-installed", message, "Install it again.") from error

    def pass_on(number: int, frame: FrameType | None) -> None:
        # The terminal has sent these to the agent too, and most agents end on a second Ctrl-C.
        if number not in FROM_THE_KEYBOARD or not _is_in_the_foreground():
            process.send_signal(number)

    earlier = {number: signal.signal(number, pass_on) for number in PASSED_ON}
    try:
        return process.wait()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _without_proxy(url: str) -> dict[str, str]:
    """Variables that keep the agent's requests to this server, and so its prompts, away from a proxy."""
    host = urlsplit(url).hostname or ""
    variables = {}
    for name, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
        listed = os.environ.get(name) or os.environ.get(other)
        variables[name] = "*" if listed == "*" else ",".join(filter(None, [listed, host]))
    return variables
