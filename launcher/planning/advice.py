"""The tips that a plan gives: flags and installs that would serve the user better."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.errors import StokerError
from launcher.planning.candidate import plan_with
from launcher.planning.first_answer import duration
from launcher.planning.fit.capacity import usual_concurrency
from launcher.planning.fit.search import LONGEST_DEFAULT_CONTEXT
from launcher.planning.plan import Facts, Plan
from launcher.units import size


def tips_for(best: Plan, fastest: Plan, facts: Facts) -> Iterator[str]:
    """`fastest` is the plan of the fastest engine that could be installed."""
    if fastest.backend_name != best.backend_name:
        yield f"{fastest.backend_name} would be faster: serve install {fastest.backend_name}"
    if best.install.tip:
        yield best.install.tip
    if best.faster:
        length = f"{best.faster.install.least_download_seconds:.0f} s"
        yield f"If the download takes {length} or more, `serve` installs {fastest.backend_name} meanwhile."
    usual = usual_concurrency(best.support)
    if best.setup.concurrency < usual and not best.job.settings.asked_concurrency:
        yield f"--concurrency {usual} would serve more requests at once, at a cost in context or bits."
    if idle := _idle_devices(best):
        yield idle
    if best.calibration.most_memory:
        forget = "`serve cache --clean calibrations` forgets that"
        yield f"An earlier start needed more memory than planned, so this one takes less. {forget}."
    elif excess := best.calibration.unpredicted_bytes:
        yield f"The last start took {size(excess)} more than estimated, so this plan allows for that."
    limit = best.support.context_limit
    longest = limit.tokens if limit else best.model.shape.context
    if longest > best.setup.context == LONGEST_DEFAULT_CONTEXT and not facts.settings.context:
        yield f"The model takes up to {longest} tokens: ask for them with --context."


def with_tip_to_skip_the_build(plan: Plan, facts: Facts) -> Plan:
    """Add a tip if only speculation needs the build. This plans again, so it is for the final plan alone."""
    if not plan.first_answer.build or facts.settings.no_speculation:
        return plan
    with suppress(StokerError):
        plain = plan_with(plan.backend, plan.model, facts.with_flags(no_speculation=True), plan.aim)
        if not plain.first_answer.build:
            saved = duration(plan.first_answer.build)
            tip = f"The engine is built only for speculative decoding: --no-speculation saves {saved}."
            return replace(plan, advice=(tip, *plan.advice))
    return plan


def _idle_devices(plan: Plan) -> str | None:
    """A tip, if the same engine would gain from the other cards."""
    job = plan.job
    used = len(plan.setup.devices)
    if job.settings.devices or job.settings.engine_args or used == len(job.devices):
        return None
    numbers = tuple(sorted(map(job.machine.accelerators.index, job.devices)))
    idle = f"{len(numbers)} cards are here, and the plan uses {used}"
    settings = job.settings.with_flags(devices=numbers, backend=plan.backend_name)
    facts = Facts((plan.model,), job.machine, settings, (), job.environments, draft=job.draft)
    with suppress(StokerError):
        wider = plan_with(plan.backend, plan.model, facts, plan.aim).setup
        gain = f"{wider.copies} copies" if wider.copies > 1 else f"a cache of {wider.cache_tokens} tokens"
        if wider.copies > 1 or wider.cache_tokens > plan.setup.cache_tokens:
            return f"{idle}: --devices {','.join(map(str, numbers))} gives {gain}."
    return f"{idle}: the others can serve another model, with --devices."
