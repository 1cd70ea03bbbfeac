"""Applies what earlier runs showed about memory. That may cost cache and context, but never precision.

Their conditions cannot all be known. So only a start that fails in this run can lower the bits.
"""

from dataclasses import replace

from launcher.errors import StokerError
from launcher.planning.candidate import lesson_for
from launcher.planning.fit.search import SHORTEST_CONTEXT
from launcher.planning.fit.shares import least_memory
from launcher.planning.plan import Facts, Plan
from launcher.planning.ranking import ranked_plan


def best_plan(facts: Facts) -> Plan:
    plan = ranked_plan(facts)
    if not any(lesson.changes_plans for lesson in facts.lessons.values()):
        return plan
    untaught = ranked_plan(replace(facts, lessons={}))
    if not _has_fewer_bits(plan, untaught):
        return plan
    try:
        smaller = _at_the_same_precision(untaught, facts)
    except StokerError:
        return untaught
    return untaught if _has_fewer_bits(smaller, untaught) else smaller


def _has_fewer_bits(plan: Plan, other: Plan) -> bool:
    is_smaller_file = plan.model.weights.stored_bytes < other.model.weights.stored_bytes
    return (
        is_smaller_file
        or plan.bits < other.bits
        or plan.setup.cache_bits < other.setup.cache_bits
        or plan.setup.value_bytes < other.setup.value_bytes
    )


def _at_the_same_precision(untaught: Plan, facts: Facts) -> Plan:
    """With the longest context that the lesson allows. If it allows none, the shortest is tried again."""
    lesson, settings = lesson_for(untaught.job, facts), untaught.job.settings
    room = min(lesson.most_memory or untaught.available, untaught.available) - lesson.unpredicted_bytes
    context = untaught.setup.context
    if not (settings.context or settings.cache_tokens):
        context = min(context, lesson.longest_context or context)
        while context > SHORTEST_CONTEXT and least_memory(untaught, context).total > room:
            context = max(SHORTEST_CONTEXT, context // 2)
    reachable = replace(
        lesson,
        unpredicted_bytes=0,
        most_memory=max(room, least_memory(untaught, context).total),
        longest_context=context,
        free_then=untaught.job.device.memory_free,
    )
    key = (untaught.model.origin.identity, untaught.backend)
    plan = ranked_plan(replace(facts, lessons={**facts.lessons, key: reachable}))
    # A start stores its plan's lesson, and these limits are for this plan alone.
    return replace(plan, lesson=replace(lesson, unpredicted_bytes=0))
