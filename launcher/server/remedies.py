"""What to try after a failure: the cause's remedy; then, if the engine was at fault, the next one."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from launcher.causes import Remedy, find_cause
from launcher.errors import StokerError
from launcher.planning.calibration import Calibration
from launcher.planning.fit.search import SHORTEST_CONTEXT
from launcher.planning.fit.shares import least_memory
from launcher.planning.plan import Facts, Plan, Rejection
from launcher.planning.published import plan_with_published
from launcher.units import GIB

LEAST_CUT = 2 * GIB
TRIES_WITH_LESS_MEMORY = 3


class Retry(NamedTuple):
    facts: Facts  # to plan again with
    intention: str  # for the user


class Remedies:
    def __init__(self) -> None:
        self._tries = Counter[tuple[str, str]]()

    def after(self, error: StokerError, plan: Plan, facts: Facts) -> Retry | None:
        """What to try next, or None if nothing is left."""
        if error.phase in ("prepare", "start") and (untuned := _without_tuning(plan, facts)):
            return untuned
        if error.phase == "start":
            retry = self._on_the_same_engine(error, plan, facts)
            if retry:
                return retry
        if error.scope == "engine" and error.phase != "install":
            retry = _with_least_loss(plan, facts)
            if retry:
                return retry
        if error.scope != "engine" or facts.settings.backend or facts.settings.strict:
            return None
        changed = _without_engine(error, plan, facts)
        following = _plan(changed)
        if not following or following.awaits_install_request:
            return None
        return Retry(changed, f"Trying {following.backend_name} instead.")

    def _on_the_same_engine(self, error: StokerError, plan: Plan, facts: Facts) -> Retry | None:
        remedy = find_cause(error.cause).remedy
        most_tries = TRIES_WITH_LESS_MEMORY if error.cause == "out-of-memory" else 1
        if remedy and self._tries[plan.backend_name, error.cause] < most_tries:
            self._tries[plan.backend_name, error.cause] += 1
            if remedy is Remedy.RETRY:  # Each start clears dead locks, and picks a new private port.
                return Retry(facts, "Trying again.")
            changed = _apply(remedy, error.cause, plan, facts)
            retry = _plan(changed)
            if retry and retry.backend_name == plan.backend_name and retry.setup != plan.setup:
                return Retry(changed, f"Trying again as {retry.describe()}{_smaller_cache(retry, plan)}.")
        if error.scope != "engine":
            return None
        if _speculates_unasked(plan):
            return Retry(facts.constrained(forbids_speculation=True), "Trying again without speculation.")
        return None if remedy else _with_another_install(plan, facts)


def after_doubt(doubt: StokerError, plan: Plan, facts: Facts) -> Iterator[Retry]:
    """What to try after a failed sanity check. The model is the likelier cause, so nothing is installed."""
    if plan.model.is_for_tests or plan.setup.nodes > 1:
        return
    if untuned := _without_tuning(plan, facts):
        yield untuned
        return
    facts = facts.constrained(forbids_installs=True)
    changed = _apply(Remedy.SAFER_DTYPE, doubt.cause, plan, facts)
    safer = _plan(changed)
    is_alike = safer and (safer.backend_name, safer.setup.device.kind) == (
        plan.backend_name,
        plan.setup.device.kind,
    )
    if safer and is_alike and safer.setup.dtype != plan.setup.dtype and not safer.quantization:
        yield Retry(changed, f"Trying again as {safer.describe()}.")
    if plan.model.weights.format != "gguf" and (retry := _with_least_loss(plan, facts)):
        yield retry
    if not facts.settings.backend and not facts.settings.strict:
        changed = _without_engine(doubt, plan, facts)
        following = _plan(changed)
        if following and following.model.is_downloaded:
            yield Retry(changed, f"Trying {following.backend_name} instead.")


def _without_tuning(plan: Plan, facts: Facts) -> Retry | None:
    if not plan.tuning or not (plan.tuning.choice.flags or plan.tuning.choice.knobs):
        return None
    forget = "`serve cache --clean tunings` forgets them"
    return Retry(replace(facts, tunings=()), f"Trying again without the tuned settings. {forget}.")


def _with_least_loss(plan: Plan, facts: Facts) -> Retry | None:
    """If the plan gave up bits only for speed, the plan that keeps them."""
    if not plan.aim:
        return None
    changed = facts.constrained(forbids_aims=True)
    retry = _plan(changed)
    if not retry or retry.awaits_install_request:
        return None
    return Retry(changed, f"Trying again as {retry.describe()}.")


def _with_another_install(plan: Plan, facts: Facts) -> Retry | None:
    """A backend may offer a second way to install its engine, such as a build from source."""
    if not plan.support.needs:
        return None
    failed = (*facts.constraints.failed_installs, plan.support.needs)
    changed = facts.constrained(failed_installs=failed)
    retry = _plan(changed)
    if not retry or retry.backend_name != plan.backend_name or retry.environment:
        return None
    needs = retry.support.needs
    return Retry(changed, f"Trying again with {needs.summary}.") if needs and needs not in failed else None


def _speculates_unasked(plan: Plan) -> bool:
    """Whether it uses the model's heads or its published drafter, and may do without."""
    speculation = plan.setup.speculation
    is_published = "mtp" in speculation.methods or (plan.draft is not None and not plan.job.draft)
    return is_published and not (speculation.by_arguments or plan.job.settings.strict)


def _without_engine(error: StokerError, plan: Plan, facts: Facts) -> Facts:
    failed = Rejection(plan.backend_name, error.cause, error.message, error.fix)
    return facts.constrained(failed_backends=(*facts.constraints.failed_backends, failed))


def after_running_out(plan: Plan, cause: str) -> Calibration:
    """The calibration of a start that had too little memory."""
    is_beside_a_device = cause == "host-out-of-memory" and plan.setup.device.kind != "cpu"
    host_free = plan.job.machine.memory_free if is_beside_a_device else 0
    return replace(_with_less_memory(plan), host_free_then=host_free)


def _with_less_memory(plan: Plan) -> Calibration:
    """Part of the shared cache goes first; then half of the context; or else a tenth of everything."""
    setup, settings, total = plan.setup, plan.job.settings, plan.memory.total
    spare = 0 if settings.cache_tokens else total - least_memory(plan, setup.context).total
    if spare > total // 10:
        return _limited(plan, most_memory=total - max(spare // 4, min(spare, LEAST_CUT)))
    if setup.context > SHORTEST_CONTEXT and not (settings.context or settings.cache_tokens):
        calibration = _with_half_the_context(plan)
        return replace(
            calibration, most_memory=min(least_memory(plan, calibration.longest_context).total, total)
        )
    return _limited(plan, most_memory=total * 9 // 10)


def _with_half_the_context(plan: Plan) -> Calibration:
    return _limited(plan, longest_context=max(plan.setup.context // 2, SHORTEST_CONTEXT))


def _limited(plan: Plan, most_memory: int = 0, longest_context: int = 0) -> Calibration:
    limits = Calibration(
        most_memory=most_memory, longest_context=longest_context, free_then=plan.job.device.memory_free
    )
    return plan.calibration.limited_by(limits)


def _apply(remedy: Remedy, cause: str, plan: Plan, facts: Facts) -> Facts:
    if remedy is Remedy.SAFER_DTYPE:
        return _without_dtype(cause, plan, facts)
    limit = after_running_out(plan, cause) if remedy is Remedy.LESS_MEMORY else _with_half_the_context(plan)
    key = (plan.model.origin.identity, plan.backend_name)
    return facts.constrained(memory_limits={**facts.constraints.memory_limits, key: limit})


def _without_dtype(cause: str, plan: Plan, facts: Facts) -> Facts:
    dtypes = {plan.setup.dtype}
    if cause != "dtype-unsupported":  # It overflowed: float16 has less range, and nothing more than float32.
        if plan.setup.dtype == "float32":
            return facts
        dtypes.add("float16")
    why = f"the start in {plan.setup.dtype} failed with {cause}"
    failed = {(plan.backend_name, dtype): why for dtype in dtypes}
    return facts.constrained(failed_dtypes={**facts.constraints.failed_dtypes, **failed})


def _smaller_cache(retry: Plan, failed: Plan) -> str:
    tokens = retry.setup.cache_tokens
    is_smaller = retry.setup.context == failed.setup.context and tokens < failed.setup.cache_tokens
    return f", with a cache of {tokens}" if is_smaller else ""


def _plan(facts: Facts) -> Plan | None:
    try:
        return plan_with_published(facts)
    except StokerError:
        return None
