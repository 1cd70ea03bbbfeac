"""serve install BACKEND"""

from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

import typer

from launcher.cli.command import Session, with_settings
from launcher.cli.output import show


@with_settings(
    "profile",
    "quantize",
    "trust_remote_code",
    "from_source",
    "image",
    "force",
    "lock_timeout",
    "stall_timeout",
)
def install(
    session: Session, backend: Annotated[str, typer.Argument(help="An engine; `serve doctor` lists them.")]
) -> None:
    """Install an engine now. With --quantize or --trust-remote-code, install what such a model needs."""
    from launcher.backend import UNOPTIMISED
    from launcher.planning.sample_model import sample_facts, sample_plan
    from launcher.provisioning.provisioner import Provisioner

    facts = sample_facts(session.settings)
    facts = replace(facts, environments=tuple(e for e in facts.environments if UNOPTIMISED not in e.features))
    plan = sample_plan(backend.lower(), facts)
    with ExitStack() as held:
        provisioner = Provisioner(facts, session, held)
        provisioner.install_engine(plan)
        for needs in plan.support.converter.needs if plan.support.converter else ():
            provisioner.provide(needs, plan)
        was_damaged = provisioner.repair_installs()
        environment = provisioner.install_engine(plan)
    document = {
        "backend": plan.backend,
        "path": str(environment.executable),
        "installed": bool(plan.to_install) or was_damaged,
    }
    session.answer(document, lambda: show(f"{plan.backend} is installed: {environment.executable}"))
