"""serve MODEL"""

import gc
import os
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import ModelsArgument, Session, with_settings
from launcher.config import FLAGS, Settings
from launcher.errors import StokerError, during, usage_error

if TYPE_CHECKING:
    from launcher.config.model_list import ListedModel
    from launcher.gateway.server import Gateway
    from launcher.server.notify import Notifier
    from launcher.server.registry import Registration

HEAD_START_SECONDS = 0.25  # the longest that opening the port waits for the facts


@with_settings(*FLAGS)
def run(
    session: Session,
    model: ModelsArgument = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once it is ready, and keep serving.")
    ] = False,
) -> None:
    """Serve each MODEL on one port. The word `run` may be left out; arguments after `--` go to the engine."""
    from launcher.config.model_list import listed_models

    listed = listed_models(model, session.settings, may_be_empty=session.settings.on_demand)
    require_node_settings(session.settings)
    if detach:
        from launcher.cli.detach import run_detached

        return run_detached(session)

    from launcher.process.logs import LOG_VARIABLE, LogWriter
    from launcher.server.notify import Notifier
    from launcher.server.registry import registered

    given = os.environ.pop(LOG_VARIABLE, None)
    log = Path(given) if given else session.new_log("server")
    session.reporter.log = LogWriter(log, is_stderr=bool(given))  # Open to the end, for main()'s error.
    try:
        with (
            registered([each.name for each in listed], log, session) as entry,
            Notifier(session.reporter.describe_stages) as notifier,
            during("plan"),
        ):
            return _serve(session, listed, entry, notifier)
    except KeyboardInterrupt:
        return session.reporter.fact("Stopped", "on request")


def require_node_settings(settings: Settings) -> None:
    if settings.nodes > 1 and (settings.node_rank is None or not settings.leader):
        raise usage_error(
            "--nodes needs this node's rank and the first node's address.", "Give --node-rank and --leader."
        )


def _serve(
    session: Session, listed: list["ListedModel"], entry: "Registration", notifier: "Notifier"
) -> None:
    gc.disable()  # It would spend a sixth of the imports' time looking for garbage.
    at_the_start = [each for each in listed if not each.settings.waits_for_a_request]
    workspaces = [(each, session.for_model(each)) for each in at_the_start]
    ours = [(each, workspace) for each, workspace in workspaces if not each.settings.attach]
    for each, _ in ours:
        _ask_its_store_ahead(each)  # The Hub's round trips take as long as the imports below.

    from launcher.facts.gather import gather_each
    from launcher.process.probe import in_background
    from launcher.server import head_start

    gathering = in_background(partial(gather_each, [each for each, _ in ours], to_run=True))
    launching = in_background(partial(head_start.begin, gathering, [workspace for _, workspace in ours]))
    wait([gathering], HEAD_START_SECONDS)  # Importing the gateway would slow it, and so delay the engine.

    from launcher.cli.announce import Announcer
    from launcher.server.admin import CatalogAdmin
    from launcher.server.catalog import Catalog
    from launcher.server.control_server import taking_commands
    from launcher.server.manager import ModelManager

    gateway = _gateway(session)
    manager = ModelManager(gateway, session.settings)
    catalog = Catalog(manager, session.settings, session.for_model)
    for each, workspace in workspaces:
        manager.add(each.model, workspace)
    with gateway, manager:
        entry.listens_at(gateway.url)
        session.describe_shared_machine(gathering.result())
        launching.result()
        gc.freeze()  # Or the first collection would search all that was imported.
        gc.enable()
        manager.share_machine(gathering.result(), session)
        catalog.add_listed([each for each in listed if each.settings.waits_for_a_request])
        catalog.discover()
        gateway.router.admin = CatalogAdmin(catalog)
        gateway.router.is_listing = False
        announcer = Announcer(session, gateway.url, entry, notifier, manager)
        with taking_commands(catalog, entry.control_file):
            manager.serve(announcer.on_change, notifier.stopping)


def _ask_its_store_ahead(listed: "ListedModel") -> None:
    from launcher.stores.remote_store import RemoteStore
    from launcher.stores.table import parse_reference

    settings = listed.settings
    with suppress(StokerError):  # Reading the model reports it.
        reference = parse_reference(listed.model, settings.revision, settings.hub)
        if isinstance(reference.store, RemoteStore) and not settings.offline:
            reference.store.ask_ahead(reference, settings.home)


def _gateway(session: Session) -> "Gateway":
    """Open the port. If one of our own servers has it, the error names that server."""
    from launcher.gateway.server import Gateway
    from launcher.server.registry import running_servers

    try:
        return Gateway(session)
    except StokerError as error:
        port = session.settings.port
        for server in running_servers(session.settings.home):
            if error.cause == "port-in-use" and server.port == str(port):
                error.message = f"Port {port} is in use by Stoker, serving {server.names} (pid {server.pid})."
                error.fix = error.fix.replace("Stop that program", f"Stop it with `serve stop {port}`")
        raise
