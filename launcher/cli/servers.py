"""serve ps, serve stop and serve logs"""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.command import Session, with_settings
from launcher.cli.output import show, show_table
from launcher.errors import during

if TYPE_CHECKING:
    from launcher.server.registry import Server

ServerArgument = Annotated[str | None, typer.Argument(help="A name, port or pid, if several are running.")]
LISTED = ("name", "url", "state", "backend", "pid", "engine_pid")
OF_EACH_MODEL = ("name", "task", "state", "backend", "engine_pid")


@with_settings()
def ps(session: Session) -> None:
    """List the running servers."""
    from launcher.server.registry import running_servers

    servers = list(map(_to_json, running_servers(session.settings.home)))
    rows = [[key.upper() for key in LISTED]]
    for server in servers:
        rows += [[{**server, **model}[key] or "" for key in LISTED] for model in server["models"]]
    session.answer(
        {"servers": servers}, lambda: show_table(rows) if servers else show("No server is running.")
    )


@with_settings()
@during("serve")
def stop(
    session: Session,
    server: ServerArgument = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every server.")] = False,
) -> None:
    """Stop a server, once its requests have finished."""
    from launcher.server.registry import find_server, running_servers

    home = session.settings.home
    chosen = running_servers(home) if every else [find_server(home, server)]
    for found in chosen:
        names = ", ".join(model.name for model in found.models)
        with session.reporter.stage("stop", f"Stopping {names} at {found.url}"):
            found.stop()
    session.answer({"stopped": list(map(_to_json, chosen))}, lambda: None)


@with_settings()
@during("serve")
def logs(
    session: Session,
    server: ServerArgument = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the server stops.")
    ] = False,
) -> None:
    """Print what a server and its engine have logged."""
    from launcher.server.registry import find_server, running_servers

    home, offsets = session.settings.home, dict[str, int]()
    found: Server | None = find_server(home, server)
    if session.invocation.wants_json and found:
        engines = {model.name: model.engine_log for model in found.models_called(server)}
        document = {"log": found.log, "engine_log": next(iter(engines.values())), "engine_logs": engines}
        return session.answer(document, lambda: None)
    while found:
        pid = found.pid
        paths = (found.log, *(model.engine_log for model in found.models_called(server)))
        offsets = {path: 0 for path in paths if path} | offsets
        _print_new(offsets)
        if not follow:
            return None
        time.sleep(0.25)
        found = next((running for running in running_servers(home) if running.pid == pid), None)
    return _print_new(offsets)


def _print_new(offsets: dict[str, int]) -> None:
    for path, offset in offsets.items():
        with suppress(OSError), open(path, "rb") as log:
            log.seek(offset if offset <= log.seek(0, 2) else 0)  # A log that grows too large starts again.
            for line in log:
                show(line.decode(errors="replace").rstrip())
            offsets[path] = log.tell()


def _to_json(server: "Server") -> dict[str, Any]:
    models = [{key: getattr(model, key) for key in OF_EACH_MODEL} for model in server.models]
    return {**{key: getattr(server, key) for key in LISTED}, "models": models}
