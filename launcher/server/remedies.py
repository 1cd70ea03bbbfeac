"""What to try after a failure: the cause's remedy, once; then, if the engine was at fault, the next one."""

from dataclasses import replace

from launcher.causes import Remedy, find_cause
from launcher.errors import StokerError
from launcher.planning.fit import SHORTEST_CONTEXT
from launcher.planning.plan import Facts, Plan, Rejection
from launcher.planning.published import plan_with_published


class Remedies:
    def __init__(self) -> None:
        self._tried: set[tuple[str, str]] = set()

    def after(self, error: StokerError, plan: Plan, facts: Facts) -> tuple[Facts, str] | None:
        """The facts to plan again with, and what that will do. None when there is nothing left to try."""
        remedy = find_cause(error.cause).remedy
        if remedy and error.phase == "start" and (plan.backend, error.cause) not in self._tried:
            self._tried.add((plan.backend, error.cause))
            if remedy is Remedy.RETRY:  # Each start clears dead locks, and picks a new private port.
                return facts, "Trying again."
            changed = _apply(remedy, error.cause, plan, facts)
            retry = _plan(changed)
            if retry and retry.backend == plan.backend and retry.setup != plan.setup:
                return changed, f"Trying again as {retry.describe()}."
            if retry and retry.needs_source_build and not plan.needs_source_build and not retry.environment:
                return changed, f"Trying again with a newer {plan.backend}, built from source."
        if error.scope != "engine" or facts.settings.backend or facts.settings.strict:
            return None
        failed = (
            *facts.past_failures.failed_backends,
            Rejection(plan.backend, error.cause, error.message, error.fix),
        )
        changed = replace(facts, past_failures=replace(facts.past_failures, failed_backends=failed))
        following = _plan(changed)
        if not following or following.awaits_install_request:
            return None
        return changed, f"Trying {following.backend} instead."


def _apply(remedy: Remedy, cause: str, plan: Plan, facts: Facts) -> Facts:
    setup, past = plan.setup, facts.past_failures
    if remedy is Remedy.SOURCE_BUILD:
        return facts.with_settings(from_source=True)
    if remedy is Remedy.SHORTER_CONTEXT:
        shorter = max(setup.context // 2, min(setup.context, SHORTEST_CONTEXT))
        past = replace(past, longest_context={**past.longest_context, plan.backend: shorter})
        if not facts.settings.context:
            memory = plan.engine.memory(plan.job, plan.support, replace(setup, context=shorter))
            past = replace(past, most_memory={**past.most_memory, plan.backend: memory.total})
    elif cause != "dtype-overflow" or setup.dtype != "float32":
        # Only more range cures an overflow: float16 never does, and nothing has more than float32.
        dtypes: set[str] = {setup.dtype, "float16"} if cause == "dtype-overflow" else {setup.dtype}
        failed = {
            (plan.backend, dtype): f"the start in {setup.dtype} failed with {cause}" for dtype in dtypes
        }
        past = replace(past, failed_dtypes={**past.failed_dtypes, **failed})
    return replace(facts, past_failures=past)


def _plan(facts: Facts) -> Plan | None:
    try:
        return plan_with_published(facts)
    except StokerError:
        return None
