"""--detach: start the server in a session of its own, and pass on what it says until it is ready."""

import json
import os
import select
import subprocess
import sys
from contextlib import closing

import typer

from launcher.causes import ExitCode
from launcher.cli.options import Session
from launcher.cli.output import show, write
from launcher.errors import StokerError
from launcher.process.kept import python_module
from launcher.process.logs import LOG_VARIABLE, LogReader


def run_detached(session: Session) -> None:
    invocation, log = session.invocation, session.new_log("server")
    ours = invocation.arguments[: len(invocation.arguments) - len(invocation.after_dashes)]
    arguments = [word for word in ours if word not in ("--detach", "--json", "--")]
    with open(log, "ab") as writing, closing(LogReader(log)) as reading:
        server = subprocess.Popen(
            [*python_module("launcher"), *arguments, "--json", "--", *invocation.after_dashes],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=writing,
            env={**os.environ, LOG_VARIABLE: str(log)},
            start_new_session=True,
        )
        assert server.stdout is not None
        try:
            has_answered = False
            while not has_answered:
                has_answered = bool(select.select([server.stdout], [], [], 0.1)[0])
                for line in reading.new_lines(is_complete=has_answered):
                    write(sys.stderr, line)
        except KeyboardInterrupt:
            server.terminate()
            raise
    if not (answer := server.stdout.readline().decode().strip()):
        message = f"The server ended with code {server.wait()} before it was ready."
        raise StokerError("engine-failed", message, f"See {log}.", ExitCode.ENGINE_FAILED, phase="start")
    if invocation.wants_json:
        show(answer)
    if not json.loads(answer)["ok"]:
        raise typer.Exit(server.wait())
