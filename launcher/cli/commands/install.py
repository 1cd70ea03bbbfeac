"""serve install BACKEND"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import Session, with_settings
from launcher.cli.output import show

MERGER = "peft"  # not an engine: it merges adapters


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
    session: Session,
    backend: Annotated[str, typer.Argument(help="An engine that `serve doctor` lists, or peft.")],
) -> None:
    """Install an engine now. With --quantize or --trust-remote-code, install what such a model needs."""
    from launcher.backend import UNOPTIMISED, Needs
    from launcher.facts.sample_model import sample_facts, sample_plan
    from launcher.planning.recipes.merge_tools import merge_needs
    from launcher.provisioning.provisioner import Provisioner

    facts = sample_facts(session.settings)
    facts = replace(facts, environments=tuple(e for e in facts.environments if UNOPTIMISED not in e.features))
    name = backend.lower()
    wanted: Needs | None
    if name == MERGER:  # Any engine's torch will do for it.
        plan = sample_plan("transformers", facts)
        *tools, wanted = merge_needs(plan.job)
    else:
        plan = sample_plan(name, facts)
        tools = list(plan.support.converter.needs if plan.support.converter else ())
        wanted = plan.support.needs
    every = [needs for needs in (wanted, *tools) if needs]
    was_missing = not all(needs.pick(plan.job) for needs in every)
    with ExitStack() as held:
        provisioner = Provisioner(facts, session, held)
        for needs in every:
            provisioner.provide(needs, plan)
        was_damaged = provisioner.repair_installs()
        path = provisioner.provide(wanted, plan).executable if wanted else Path()
    document = {"backend": name, "path": str(path), "installed": was_missing or was_damaged}
    session.answer(document, lambda: show(f"{name} is installed: {path}"))
