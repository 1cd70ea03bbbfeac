"""What to try after a failure: the cause's remedy; then, if the engine was at fault, the next one."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from launcher.causes import Remedy, find_cause
from launcher.errors import StokerError
from launcher.planning.fit.search import SHORTEST_CONTEXT
from launcher.planning.fit.shares import least_memory
from launcher.planning.past_starts import Lesson
from launcher.planning.plan import Facts, Plan, Rejection
from launcher.planning.published import plan_with_published
from launcher.units import GIB

LEAST_CUT = 2 * GIB
TRIES_WITH_LESS_MEMORY = 3


class Remedies:
    def __init__(self) -> None:
        self._tries = Counter[tuple[str, str]]()

    def after(self, error: StokerError, plan: Plan, facts: Facts) -> tuple[Facts, str] | None:
        """The facts to plan again with, and what that will do. None when there is nothing left to try."""
        remedy = find_cause(error.cause).remedy
        most_tries = TRIES_WITH_LESS_MEMORY if error.cause == "out-of-memory" else 1
        if remedy and error.phase == "start" and self._tries[plan.backend, error.cause] < most_tries:
            self._tries[plan.backend, error.cause] += 1
            if remedy is Remedy.RETRY:  # Each start clears dead locks, and picks a new private port.
                return facts, "Trying again."
            changed = _apply(remedy, error.cause, plan, facts)
            retry = _plan(changed)
            if retry and retry.backend == plan.backend and retry.setup != plan.setup:
                return changed, f"Trying again as {retry.describe()}{_smaller_cache(retry, plan)}."
        if error.scope == "engine" and error.phase == "start" and _uses_heads_unasked(plan):
            return facts.constrained(forbids_speculation=True), "Trying again without speculation."
        if error.scope == "engine" and error.phase == "start" and remedy is None:
            changed = facts.with_flags(from_source=True)
            if _replaces_ready_build(_plan(changed), plan):
                return changed, f"Trying again with a newer {plan.backend}, built from source."
        if error.scope != "engine" or facts.settings.backend or facts.settings.strict:
            return None
        following = _plan(changed := _without_engine(error, plan, facts))
        if not following or following.awaits_install_request:
            return None
        return changed, f"Trying {following.backend} instead."


def after_doubt(doubt: StokerError, plan: Plan, facts: Facts) -> Iterator[tuple[Facts, str]]:
    """The model is the likelier culprit, so nothing is installed or downloaded for these tries."""
    if plan.model.is_for_tests or plan.setup.nodes > 1:
        return
    facts = facts.constrained(forbids_installs=True)
    safer = _plan(changed := _apply(Remedy.SAFER_DTYPE, doubt.cause, plan, facts))
    is_alike = safer and (safer.backend, safer.setup.device.kind) == (plan.backend, plan.setup.device.kind)
    if safer and is_alike and safer.setup.dtype != plan.setup.dtype and not safer.quantization:
        yield changed, f"Trying again as {safer.describe()}."
    if not facts.settings.backend and not facts.settings.strict:
        following = _plan(changed := _without_engine(doubt, plan, facts))
        if following and following.model.is_downloaded:
            yield changed, f"Trying {following.backend} instead."


def _replaces_ready_build(retry: Plan | None, failed: Plan) -> bool:
    if retry is None or retry.backend != failed.backend or retry.environment:
        return False
    return retry.needs_source_build and not failed.needs_source_build


def _uses_heads_unasked(plan: Plan) -> bool:
    speculation = plan.setup.speculation
    return "mtp" in speculation.methods and not (speculation.by_arguments or plan.job.settings.strict)


def _without_engine(error: StokerError, plan: Plan, facts: Facts) -> Facts:
    past = facts.constraints
    failed = (*past.failed_backends, Rejection(plan.backend, error.cause, error.message, error.fix))
    return replace(facts, constraints=replace(past, failed_backends=failed))


def after_running_out(plan: Plan, cause: str) -> Lesson:
    """The lesson of a start that had too little memory."""
    is_beside_a_device = cause == "host-out-of-memory" and plan.setup.device.kind != "cpu"
    host_free = plan.job.machine.memory_free if is_beside_a_device else 0
    return replace(_with_less_memory(plan), host_free_then=host_free)


def _with_less_memory(plan: Plan) -> Lesson:
    """Part of the shared cache goes first; then half of the context; or else a tenth of everything."""
    setup, settings, total = plan.setup, plan.job.settings, plan.memory.total
    spare = 0 if settings.cache_tokens else total - least_memory(plan, setup.context).total
    if spare > total // 10:
        return _limited(plan, most_memory=total - max(spare // 4, min(spare, LEAST_CUT)))
    if setup.context > SHORTEST_CONTEXT and not (settings.context or settings.cache_tokens):
        lesson = _with_half_the_context(plan)
        return replace(lesson, most_memory=min(least_memory(plan, lesson.longest_context).total, total))
    return _limited(plan, most_memory=total * 9 // 10)


def _with_half_the_context(plan: Plan) -> Lesson:
    return _limited(plan, longest_context=max(plan.setup.context // 2, SHORTEST_CONTEXT))


def _limited(plan: Plan, most_memory: int = 0, longest_context: int = 0) -> Lesson:
    limits = Lesson(
        most_memory=most_memory, longest_context=longest_context, free_then=plan.job.device.memory_free
    )
    return plan.lesson.limited_by(limits)


def _apply(remedy: Remedy, cause: str, plan: Plan, facts: Facts) -> Facts:
    setup, past = plan.setup, facts.constraints
    if remedy in (Remedy.LESS_MEMORY, Remedy.SHORTER_CONTEXT):
        lesson = (
            after_running_out(plan, cause) if remedy is Remedy.LESS_MEMORY else _with_half_the_context(plan)
        )
        limits = {**past.memory_limits, (plan.model.origin.identity, plan.backend): lesson}
        return replace(facts, constraints=replace(past, memory_limits=limits))
    needs_range = cause != "dtype-unsupported"
    if not needs_range or setup.dtype != "float32":
        # Only more range cures an overflow: float16 never does, and nothing has more than float32.
        dtypes: set[str] = {setup.dtype, "float16"} if needs_range else {setup.dtype}
        failed = {
            (plan.backend, dtype): f"the start in {setup.dtype} failed with {cause}" for dtype in dtypes
        }
        past = replace(past, failed_dtypes={**past.failed_dtypes, **failed})
    return replace(facts, constraints=past)


def _smaller_cache(retry: Plan, failed: Plan) -> str:
    tokens = retry.setup.cache_tokens
    is_smaller = retry.setup.context == failed.setup.context and tokens < failed.setup.cache_tokens
    return f", with a cache of {tokens}" if is_smaller else ""


def _plan(facts: Facts) -> Plan | None:
    try:
        return plan_with_published(facts)
    except StokerError:
        return None
