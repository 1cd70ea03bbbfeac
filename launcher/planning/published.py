"""Plans with a published quantisation in place of making one.

Only the owner's is taken unasked, or a trusted publisher's. Anyone else's is offered.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.backend import Change
from launcher.config import Settings
from launcher.errors import StokerError
from launcher.models.model import Model
from launcher.models.origin import is_published_by, owner_of
from launcher.planning.calibrated import best_plan
from launcher.planning.commands import command_line
from launcher.planning.fit.precision import WEIGHT_STEPS, Compromise
from launcher.planning.plan import Facts, Plan
from launcher.planning.preference import may_stand_in, rate
from launcher.planning.ranking import FEWEST_GOOD_BITS
from launcher.units import size

MEMORY_CAUSES = ("out-of-memory", "host-out-of-memory")


def could_help(facts: Facts) -> bool:
    """Whether to search for copies: the plan would download the model to quantise it, or lacks memory."""
    origin = facts.models[0].origin
    if not origin.snapshot or facts.settings.offline or facts.models[0].adapter:
        return False
    try:
        return bool(best_plan(facts).setup.quantize and origin.download_bytes)
    except StokerError as error:
        return error.cause in (*MEMORY_CAUSES, "disk-full")


def may_replace(settings: Settings) -> bool:
    return not (settings.fixes_precision or settings.revision)


def is_trusted(copy: Model, original: str, settings: Settings) -> bool:
    """Whether a copy may replace the model called `original`. Trust in a model's code is for its owner's."""
    if is_published_by(copy.origin.name, [owner_of(original)]):
        return True
    return is_published_by(copy.origin.name, settings.trusted_publishers) and not copy.needs_code


def plan_with_published(facts: Facts) -> Plan:
    try:
        plan = best_plan(facts)
    except StokerError:
        if taken := _trusted_plan(facts, None):
            return taken
        raise
    if not plan.setup.quantize:
        return plan
    if taken := _trusted_plan(facts, plan):
        return taken
    for offer, command in offers(facts):
        if _is_no_worse(offer, plan):
            return replace(plan, advice=(*plan.advice, _tip(plan, offer, command)))
    return plan


def _is_no_worse(copy: Plan, own: Plan) -> bool:
    return copy.compromise <= max(own.compromise, Compromise.REDUCED_CONTEXT) and may_stand_in(copy, own)


def _tip(plan: Plan, offer: Plan, command: str) -> str:
    settings = plan.job.settings
    tip = f"A published {offer.quantization} copy has only {size(offer.model.weights.stored_bytes)}"
    saved = plan.model.origin.download_bytes - offer.model.origin.download_bytes
    if saved > 0:
        tip += f", which saves {size(saved)} of download"
    publishers = (*settings.trusted_publishers, owner_of(offer.model.origin.name))
    trusting = settings.with_flags(trusted_publishers=publishers)
    original = plan.model.origin.name
    needs_trust = is_trusted(offer.model, original, trusting) and not is_trusted(
        offer.model, original, settings
    )
    if needs_trust and may_replace(settings) and offer.bits >= FEWEST_GOOD_BITS:
        tip += f". --trusted-publishers {','.join(publishers)} would take it unasked. To serve it by name"
    return f"{tip}: {command}"


def offers(facts: Facts) -> list[tuple[Plan, str]]:
    """The published quantisations that plan, best first, each with its command."""
    # Trust in the model's code does not pass to somebody else's copy.
    settings = facts.settings.without_flags("revision", "quantize", "dtype", "trust_remote_code")
    plans = sorted(_plans(replace(facts, settings=settings)), key=_loss)
    return [(plan, command_line(plan.model.origin.location, settings)) for plan in plans]


def as_replacement(plan: Plan, asked: str) -> Plan:
    """Mark a plan's model as a replacement. Clients still find it under the name that was asked for."""
    whose = (
        "its owner's"
        if is_published_by(plan.model.origin.name, [owner_of(asked)])
        else "a trusted publisher's"
    )
    why = f"{whose} {plan.quantization} copy, so that nothing is quantised here; --strict forbids this"
    job = replace(plan.job, settings=plan.job.settings.with_flags(name=plan.job.settings.name or asked))
    return replace(
        plan, job=job, changes=(Change("model", asked, plan.model.origin.location, why), *plan.changes)
    )


def _trusted_plan(facts: Facts, own: Plan | None) -> Plan | None:
    """The plan with a trusted copy. `own` is the one that would quantise the model here, if there is any."""
    origin = facts.models[0].origin
    if not may_replace(facts.settings) or not origin.download_bytes:
        return None
    trusted = [models for models in facts.published if is_trusted(models[0], origin.name, facts.settings)]
    plans = _plans(replace(facts, published=tuple(trusted)))
    good = [plan for plan in plans if plan.bits >= FEWEST_GOOD_BITS and (not own or _is_no_worse(plan, own))]
    if facts.settings.prefer == "speed":
        best = max(good, key=rate, default=None)
    else:
        best = min(good, key=lambda plan: (bool(plan.model.origin.download_bytes), _loss(plan)), default=None)
    return best and as_replacement(best, origin.name)


def _plans(facts: Facts) -> Iterator[Plan]:
    for copies in facts.published:
        models = tuple(copy.with_template(facts.models[0].given_template) for copy in copies)
        with suppress(StokerError):
            plan = best_plan(replace(facts, models=models))
            if not plan.setup.quantize:
                yield plan


def _loss(plan: Plan) -> tuple[int, bool, int]:
    of_weights = WEIGHT_STEPS.get(f"{plan.bits}bit", Compromise.BARELY_USABLE_CONTEXT)
    return max(plan.compromise, of_weights), bool(plan.to_install), -plan.backend.speed_for(plan.job)
