"""serve prepare MODEL"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.command import ModelArgument, Session, with_settings
from launcher.cli.output import show
from launcher.errors import StokerError, usage_error
from launcher.settings import PLANNING


@with_settings(*PLANNING, "lock_timeout", "stall_timeout")
def prepare(
    session: Session,
    model: ModelArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a self-contained folder here.")
    ] = None,
) -> None:
    """Download and repair MODEL for the engine that would serve it, and print the folder."""
    from launcher.planning.gather import gather_facts
    from launcher.provisioning.prepare import check_destination, export
    from launcher.provisioning.provisioner import Provisioner

    if out and session.settings.draft:
        fix = "Prepare the draft with a command of its own, or leave out --out."
        raise usage_error("--out holds one model, and --draft names a second.", fix)
    facts = gather_facts(model, session.settings, to_run=True)
    if facts.settings.backend:  # Preparing for an engine does not need that engine to be installed.
        facts = facts.with_settings(no_install=False, offline=False)
    if out:
        check_destination(out, facts.models[0].origin.folder)
    with ExitStack() as held:
        provisioner = Provisioner(facts, session, held)
        plan = provisioner.plan_for_preparing()
        while True:
            try:
                plan, prepared = provisioner.prepare(plan)
                break
            except StokerError as error:
                if not provisioner.repair(error):
                    raise
                plan = provisioner.plan()
        path = (export(plan, prepared, out, session) if out else prepared).path
    draft = plan.draft and str(plan.draft.model_folder)
    if draft:
        session.reporter.fact("Draft", draft)
    document = {"path": str(path), "draft_path": draft, "changes": [c.to_json() for c in plan.changes]}
    session.answer(document, lambda: show(str(path)))
