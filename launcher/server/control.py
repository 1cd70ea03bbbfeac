"""The private channel by which `serve load` and `serve unload` reach a running server.

It is apart from the public port, because a command may name a path and start a download. It listens on
loopback, and a file that only the server's user can read holds its port and key. Each side sends lines of
JSON: the command one request, and the server the running stage until it has the answer.
"""

import json
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from launcher.causes import ExitCode
from launcher.errors import StokerError
from launcher.files import read_record
from launcher.report import Reporter, Stage
from launcher.server.registry import ServerRecord, control_file

FORMAT = 1
SILENCE_SECONDS = 30  # The server sends several lines a second.


def load_model(
    server: ServerRecord, model: str, flags: Mapping[str, Any], home: Path, reporter: Reporter
) -> dict[str, Any]:
    """Have a server load a model, and return its name, plan and sanity. A path must be absolute."""
    return _ask(server, {"action": "load", "model": model, "flags": flags}, home, reporter)


def unload_model(server: ServerRecord, model: str, home: Path, reporter: Reporter) -> dict[str, Any]:
    return _ask(server, {"action": "unload", "model": model}, home, reporter)


def _ask(server: ServerRecord, request: dict[str, Any], home: Path, reporter: Reporter) -> dict[str, Any]:
    channel = read_record(control_file(home, server), FORMAT)
    if channel is None:
        message = f"The server at {server.url} takes no commands: it is starting, older, or another user's."
        raise StokerError("server-not-found", message, "Wait until it is ready, or start it again.")
    try:
        with socket.create_connection(("127.0.0.1", channel["port"]), SILENCE_SECONDS) as connection:
            connection.sendall(json.dumps(request | {"key": channel["key"]}, default=str).encode() + b"\n")
            answer = _show_stages(connection, reporter)
    except OSError:
        answer = None
    if answer is None:
        message = f"The server at {server.url} stopped answering."
        raise StokerError("server-not-found", message, f"See `serve logs {server.port}`.")
    return answer


def _show_stages(connection: socket.socket, reporter: Reporter) -> dict[str, Any] | None:
    """Show the server's stages as our own, and return its answer."""
    shown: Stage | None = None
    with connection.makefile("rb") as lines, ExitStack() as showing:
        for line in lines:
            document: dict[str, Any] = json.loads(line)
            if "ok" in document:
                if not document.pop("ok"):
                    raise _as_error(document)
                return document
            theirs = document["stage"]
            if (shown and shown.title) != (theirs and theirs["title"]):
                showing.close()
                shown = theirs and showing.enter_context(reporter.stage(theirs["name"], theirs["title"]))
            if shown:
                for key in ("total", "unit", "done", "detail"):
                    setattr(shown, key, theirs[key])
    return None


def _as_error(answer: dict[str, Any]) -> StokerError:
    return StokerError(**answer.pop("error"), exit_code=ExitCode(answer.pop("exit_code")), details=answer)
