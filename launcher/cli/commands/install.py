"""serve install BACKEND"""

from contextlib import ExitStack
from dataclasses import replace
from itertools import filterfalse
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
    from launcher.facts.sample_model import sample_facts
    from launcher.planning.candidate import job_for, plan_with
    from launcher.planning.ranking import require_known_backend
    from launcher.planning.recipes.preparation_tools import merge_needs
    from launcher.provisioning.provisioner import Provisioner

    name = backend.lower()
    facts = sample_facts(session.settings.with_flags(backend=name))
    if name == MERGER:
        job = job_for(name, facts.models[0], facts)
        every = list(reversed(merge_needs(job)))
    else:
        engine = require_known_backend(name, facts)
        facts = replace(facts, environments=tuple(filterfalse(engine.is_stopgap, facts.environments)))
        plan = plan_with(engine, facts.models[0], facts)
        job = plan.job
        every = [plan.support.needs] if plan.support.needs else []
        every += plan.recipe.converter.needs if plan.recipe.converter else ()
    was_missing = not all(needs.pick(job) for needs in every)
    with ExitStack() as held:
        provisioner = Provisioner(facts, session, held)
        for needs in every:
            provisioner.provide(needs, job)
        was_damaged = provisioner.repair_installs()
        path = provisioner.provide(every[0], job).executable if every else Path()
    document = {"backend": name, "path": str(path), "installed": was_missing or was_damaged}
    session.answer(document, lambda: show(f"{name} is installed: {path}"))
