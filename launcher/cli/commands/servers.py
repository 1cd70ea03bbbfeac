"""serve ps, serve stop and serve logs"""

import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import Session, with_settings
from launcher.cli.output import show, show_table
from launcher.errors import during

if TYPE_CHECKING:
    from launcher.server.registry import Ending, ServerRecord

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
        rows += [[{**server, **model}[key] or "" for key in LISTED] for model in server["models"] or [{}]]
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
        with session.reporter.stage("stop", f"Stopping {found.names} at {found.url}"):
            found.stop()
    session.answer({"stopped": list(map(_to_json, chosen))}, lambda: None)


@with_settings()
@during("serve")
def logs(
    session: Session,
    server: Annotated[str | None, typer.Argument(help="A name, port or pid. Default: the latest.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the server stops.")
    ] = False,
) -> None:
    """Print what a server and its engine have logged, even after it has ended."""
    from launcher.server.registry import find_latest

    found = find_latest(session.settings.home, server)
    engines = {model.name: model.engine_log for model in found.models_called(server)}
    document = {
        "log": found.log,
        "engine_log": next(iter(engines.values()), None),
        "engine_logs": engines,
        "ended": found.ended and asdict(found.ended),
    }
    session.answer(document, lambda: _print_logs(session, found, server, follow))


def _print_logs(session: Session, server: "ServerRecord", which: str | None, follow: bool) -> None:
    from launcher.process.logs import LogReader
    from launcher.server.registry import as_it_is_now

    readers: dict[str, LogReader] = {}
    last_printed = None
    with ExitStack() as stack:
        while True:
            has_gone = not server.process()  # Its last lines come after its record says that it has ended.
            server = as_it_is_now(session.settings.home, server)
            for path in server.logs(which):
                if path not in readers:
                    readers[path] = stack.enter_context(closing(LogReader(Path(path))))
            for path, reader in readers.items():
                for line in reader.new_lines(is_complete=has_gone or not follow):
                    if path != last_printed:
                        session.reporter.fact("Log", path)
                        last_printed = path
                    show(line)
            if has_gone or not follow:
                break
            time.sleep(0.25)
    if not last_printed:
        session.reporter.warn(f"No log of it is left in {session.settings.home / 'logs'}.")
    named = f"{server.names} at {server.url} (pid {server.pid})"
    if server.ended:
        session.reporter.fact("Ended", f"{named} {_describe(server.ended)}")
    else:
        session.reporter.fact("Running", named)


def _describe(ending: "Ending") -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(ending.time))
    if ending.how == "killed":
        return f"ended without a word before {when}: it was killed, or the machine went down."
    return f"failed at {when}: {ending.error}" if ending.how == "failed" else f"was stopped at {when}."


def _to_json(server: "ServerRecord") -> dict[str, Any]:
    models = [{key: getattr(model, key) for key in OF_EACH_MODEL} for model in server.models]
    first = models[0] if models else {"state": "no model"}  # It stands for the server.
    fields = {"url": server.url, "pid": server.pid, **first}
    return {**{key: fields.get(key) for key in LISTED}, "on_demand": server.on_demand, "models": models}
