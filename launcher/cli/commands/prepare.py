"""serve prepare MODEL"""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import ModelsArgument, Session, with_settings
from launcher.cli.output import show
from launcher.config import Settings, Tag, tagged
from launcher.errors import StokerError, usage_error
from launcher.workspace import Workspace

if TYPE_CHECKING:
    from launcher.planning.plan import Facts, Plan


@with_settings(*tagged(Tag.PLANNING), "lock_timeout", "stall_timeout")
def prepare(
    session: Session,
    model: ModelsArgument = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a self-contained folder here.")
    ] = None,
) -> None:
    """Download and repair each MODEL for the engine that would serve it, and print the folder."""
    from launcher.config.model_list import listed_models, without_attached
    from launcher.facts.gather import gather_each
    from launcher.planning.together import share_out
    from launcher.provisioning.prepare import check_destination

    listed = without_attached(listed_models(model, session.settings), session.reporter)
    if out and len(listed) > 1:
        fix = "Prepare each with a command of its own, or leave out --out."
        raise usage_error(f"--out holds one model, and {len(listed)} are listed.", fix)
    if out and listed[0].settings.draft:
        fix = "Prepare the draft with a command of its own, or leave out --out."
        raise usage_error("--out holds one model, and --draft names a second.", fix)
    every = [
        # Preparing for an engine does not need that engine to be installed.
        facts.with_flags(no_install=False, offline=False) if facts.settings.backend else facts
        for facts in gather_each(listed, to_run=True)
    ]
    if out:
        check_destination(out, every[0].models[0].origin.folder)
    session.describe_shared_machine(every)
    models = [
        _prepare(facts, out, session.for_model(each))
        for each, facts in zip(listed, share_out(every, session.settings), strict=True)
    ]
    session.answer({**models[0], "models": models}, lambda: show("\n".join(each["path"] for each in models)))


def _prepare(facts: "Facts", out: Path | None, workspace: Workspace) -> dict[str, Any]:
    from launcher.provisioning.prepare import export
    from launcher.provisioning.provisioner import Provisioner

    with ExitStack() as held:
        provisioner = Provisioner(facts, workspace, held)
        plan = provisioner.plan_for_preparing()
        if not out:
            _require_engine_in_an_image(plan, workspace.settings)
        while True:
            try:
                plan = provisioner.prepare(plan)
                break
            except StokerError as error:
                if not provisioner.repair(error):
                    raise
                plan = provisioner.plan_and_announce()
        path = export(plan, out, workspace) if out else plan.model_folder
    draft = plan.draft and str(plan.draft.model_folder)
    if draft:
        workspace.reporter.fact("Draft", draft)
    changes = [change.to_json() for change in plan.changes]
    return {"name": plan.name, "path": str(path), "draft_path": draft, "changes": changes}


def _require_engine_in_an_image(plan: "Plan", settings: Settings) -> None:
    """Refuse before the download, if the image's server could neither find the engine nor install it."""
    if not (settings.shared_home and settings.no_install and plan.support.needs in plan.to_install):
        return
    # An install that was found may only seem unfit, since an init container sees no GPU.
    if not list(plan.backend.discover(plan.job.machine, settings)):
        message = f"This image lacks {plan.to_install[0].summary}, and --no-install forbids installing it."
        fix = f"Build the image with ENGINES={plan.backend_name}: `serve k8s` prints the whole command."
        raise StokerError("engine-not-installed", message, fix)
