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
    invocation = session.invocation
    log = session.new_log("server")
    arguments = [word for word in invocation.ours if word not in ("--detach", "--json", "--")]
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
    answer = require_ready(server, session, f"See {log}.")
    if invocation.wants_json:
        show(answer)


def require_ready(server: "subprocess.Popen[bytes]", session: Session, how_to_see_its_log: str) -> str:
    """Return the answer of a child that runs `serve run --json`, or end the command as the child ended."""
    assert server.stdout is not None
    answer = server.stdout.readline().decode().strip()
    if not answer:
        message = f"The server ended with code {server.wait()} before it was ready."
        raise StokerError("engine-failed", message, how_to_see_its_log, ExitCode.ENGINE_FAILED, phase="start")
    if not json.loads(answer)["ok"]:  # It has printed its error.
        if session.invocation.wants_json:
            show(answer)
        raise typer.Exit(server.wait())
    return answer
