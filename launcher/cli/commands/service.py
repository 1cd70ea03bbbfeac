"""serve service MODEL"""

import math
import os
import re
import shlex
from typing import Annotated

import typer

from launcher.cli.commands.run import require_node_settings
from launcher.cli.options import ModelsArgument, Session, with_settings
from launcher.cli.output import show
from launcher.config import FLAGS
from launcher.errors import usage_error
from launcher.files import slug

UNIT_NAME = re.compile(r"\w[\w.-]{0,99}", re.A)
UNDECODED = re.compile("[\ud800-\udfff]")


@with_settings(*FLAGS)
def service(
    session: Session,
    model: ModelsArgument = None,
    system: Annotated[
        bool | None,
        typer.Option("--system/--user", help="Whose service it is. Default: the system's only for root."),
    ] = None,
    unit: Annotated[
        str | None, typer.Option(metavar="NAME", help="The service's name. Default: stoker-MODEL.")
    ] = None,
) -> None:
    """Print a systemd unit, or on a Mac a launchd file, that keeps each MODEL running."""
    from launcher.config.model_list import listed_models
    from launcher.deploy.services import launchd, systemd
    from launcher.deploy.services.definition import describe_service, program
    from launcher.facts.gather import find_machine, gather_each
    from launcher.gateway.http.access import require_key_beyond_loopback
    from launcher.planning.together import plan_together
    from launcher.server.registry import STOP_TIMEOUT

    settings = session.settings
    listed = listed_models(model, settings, may_be_empty=settings.on_demand)
    if unit is not None and not UNIT_NAME.fullmatch(unit := unit.removesuffix(".service")):
        raise usage_error(f"{unit!r} cannot be a service's name.", f"Give --unit {slug(unit)}.")
    require_node_settings(settings)
    require_key_beyond_loopback(settings, settings.host, bool(settings.key()))
    ours = [each for each in listed if not each.settings.attach]
    every = gather_each(ours, to_run=False)
    plans = plan_together(every, settings).plans if every else ()
    machine = every[0].machine if every else find_machine(settings)

    names = [plan.name for plan in plans] + [each.name for each in listed if each.settings.attach]
    subject = "on-demand" if settings.on_demand else slug(names[0].rpartition("/")[2]).lower()
    made = describe_service(
        name=unit or f"stoker-{subject}",
        description=f"Stoker serving {'models on demand' if settings.on_demand else ', '.join(names)}",
        models=model or (),
        origins=[origin for plan in plans for part in plan.parts for origin in part.model.origins],
        settings=settings,
        is_system=os.geteuid() == 0 if system is None else system,
        stop_seconds=math.ceil(settings.drain_timeout) + STOP_TIMEOUT,
    )
    manager = launchd if machine.os == "macos" else systemd
    for word in filter(UNDECODED.search, (*made.command, *made.variables.values(), str(made.folder))):
        raise usage_error(f"{word!r} is not UTF-8, as a service's file must be.", "Rename it.")
    text, notes = manager.text(made), list(manager.notes(made))
    if machine.is_profile:
        notes.append("The paths are this machine's, and the service plans for the profile at each start.")
    commands = list(manager.commands(made, shlex.join([*program(), *session.invocation.without("--json")])))

    for each, plan in zip(ours, plans, strict=True):
        reporter = session.for_model(each).reporter
        reporter.fact("Engine", f"{plan.describe()} ({plan.reason})")
    for label, lines in (("Note", notes), ("Run", commands)):
        for line in lines:
            session.reporter.fact(label, line)
    document = {"name": made.name, "path": str(manager.path(made)), "text": text}
    session.answer({**document, "notes": notes, "commands": commands}, lambda: show(text))
