"""Chooses among an engine's methods of speculative decoding, and plans the draft model."""

from dataclasses import replace

from launcher.backend import Change, Job, Setup, Speculation, Support
from launcher.errors import StokerError
from launcher.planning.fit import capacity
from launcher.planning.fit.memory_check import MemoryCheck
from launcher.planning.plan import Constraints, Plan
from launcher.planning.recipes.recipe import write_recipe

LARGEST_USEFUL_DRAFT = 1 / 3  # of the model's parameters
# A recurrent model keeps a state for each guess of each request. These many requests must stay.
ENOUGH_CONCURRENCY = {"speed": 1, "balanced": 4, "quality": 64}


def as_asked(job: Job, support: Support, constraints: Constraints) -> tuple[Support, tuple[Change, ...]]:
    """Applies --draft and --no-speculation. The arguments after `--` win over both, as a listed change."""
    least = support.speculations[-1]
    why = "the arguments after `--` decide it"
    if job.draft and "draft" not in least.methods:
        if least.by_arguments:
            return support, (Change("--draft", job.settings.draft, None, why),)
        raise StokerError("draft-unsupported", f"{job.engine} does not support --draft.")
    if constraints.forbids_speculation:
        return replace(support, speculations=(Speculation("the start with it failed"),)), ()
    if not job.settings.no_speculation or job.model.pooling:
        return support, ()
    if least.by_arguments:
        return support, (Change("--no-speculation", "on", "off", why),) if least.methods else ()
    return replace(support, speculations=(Speculation("--no-speculation turns it off"),)), ()


def with_speculation(fitted: Setup, check: MemoryCheck) -> Setup:
    """Add capacity, and the best optional speculation. That may take spare cache, and some concurrency."""
    plain = capacity.with_capacity(fitted, check)
    margin = capacity.LEAST_MARGIN if check.fits(plain, capacity.LEAST_MARGIN) else 0
    for speculation in check.support.speculations[:-1]:
        if speculation.needs_one_copy and fitted.copies > 1:
            continue
        enough = plain.concurrency
        if speculation.methods != ("ngram",):  # Heads or a draft speed up every reply.
            enough = min(enough, ENOUGH_CONCURRENCY.get(check.job.preference, enough))
        trial = replace(fitted, speculation=speculation)
        if check.fits(trial, margin):
            setup = capacity.with_capacity(trial, check)
            if setup.concurrency >= enough:
                return setup
    return plain


def with_draft(plan: Plan, support: Support) -> Plan:
    job = plan.job.for_draft()
    setup = plan.setup.for_draft()
    support = replace(support, needs=plan.support.needs)
    recipe = write_recipe(plan.backend, job, support, setup)
    draft = replace(plan, job=job, support=support, setup=setup, recipe=recipe, changes=())
    changes = (replace(change, what=f"draft's {change.what}") for change in recipe.changes)
    share = job.model.weights.parameters / plan.model.weights.parameters
    if share > LARGEST_USEFUL_DRAFT:
        large = f"The draft has {share:.0%} of the model's parameters"
        plan = replace(plan, warnings=(f"{large}, so it may cost more time than it saves.",))
    return replace(plan, draft=draft, changes=(*plan.changes, *changes))
