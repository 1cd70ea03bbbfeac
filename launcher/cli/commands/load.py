"""serve load and serve unload"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import Session, with_settings
from launcher.config import FLAGS, ServerSettings
from launcher.errors import during

if TYPE_CHECKING:
    from launcher.server.registry import ServerRecord

OF_A_MODEL = [name for name in FLAGS if name not in ServerSettings.model_fields and name != "attach"]

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", show_default=False)]
ServerOption = Annotated[
    str | None, typer.Option("--server", metavar="PORT", help="Which server, if several are running.")
]


@with_settings(*OF_A_MODEL)
@during("serve")
def load(session: Session, model: ModelArgument, server: ServerOption = None) -> None:
    """Have a running server load MODEL now. A new one is downloaded and added, with these options."""
    from launcher.cli.connect.loading import load_on

    found = _server_for(session, model, server)
    loaded = load_on(found, model, session.settings.given_flags(*OF_A_MODEL, "engine_args"), session)
    if plan := loaded["plan"]:
        session.reporter.fact("Engine", _describe(plan))
        for warning in plan["warnings"]:
            session.reporter.warn(warning)
    caveat = "" if loaded["sanity"] == "ok" else " (sanity: doubtful)"
    session.reporter.fact("Ready", f"{loaded['name']} at {found.url}/v1{caveat}")
    session.answer({"url": found.url, "pid": found.pid, **loaded}, lambda: None)


@with_settings()
@during("serve")
def unload(session: Session, model: ModelArgument, server: ServerOption = None) -> None:
    """Free the memory of a running server's MODEL, once it has answered. A request loads it again."""
    from launcher.cli.connect.loading import absolute
    from launcher.server.control import unload_model

    found = _server_for(session, model, server)
    unloaded = unload_model(found, absolute(model), session.settings.home, session.reporter)
    session.reporter.fact("Unloaded", f"{unloaded['name']} at {found.url}")
    session.answer({"url": found.url, "pid": found.pid, **unloaded}, lambda: None)


def _server_for(session: Session, model: str, asked: str | None) -> "ServerRecord":
    """The server that was asked for; or else the only one, the only one with the model, or on demand."""
    from launcher.errors import usage_error
    from launcher.server.registry import find_server, running_servers

    home = session.settings.home
    running = running_servers(home)
    if asked or len(running) <= 1:
        return find_server(home, asked)
    having = [server for server in running if server.is_called(model)]
    choices = having or [server for server in running if server.on_demand]
    if len(choices) == 1:
        return choices[0]
    ports = ", ".join(server.port for server in choices or running)
    raise usage_error(f"Several servers are running, on the ports {ports}.", "Name one with --server PORT.")


def _describe(plan: dict[str, Any]) -> str:
    precision = f"{plan['quantization']} weights" if plan["quantization"] else plan["dtype"]
    return f"{plan['backend']} on {plan['device']}, {precision}, {plan['context']} tokens ({plan['reason']})"
