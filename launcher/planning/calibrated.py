"""Plans with the memory calibrations of earlier runs.

They may be stale, so they only shrink the cache and the context. Only a failure in this run lowers precision.
"""

from dataclasses import replace

from launcher.errors import StokerError
from launcher.planning.candidate import calibration_for
from launcher.planning.fit.search import SHORTEST_CONTEXT
from launcher.planning.fit.shares import least_memory
from launcher.planning.measured import with_measured_speed
from launcher.planning.plan import Facts, Plan
from launcher.planning.ranking import ranked_plan
from launcher.planning.tuned import tuned_plan


def best_plan(facts: Facts) -> Plan:
    """The best plan, with all that this machine has shown: memory, the tuner's choice, and speed."""
    plan = tuned_plan(_calibrated_plan(facts), facts, _calibrated_plan)
    return with_measured_speed(plan, facts.speeds)


def _calibrated_plan(facts: Facts) -> Plan:
    plan = ranked_plan(facts)
    if not any(calibration.changes_plans for calibration in facts.calibrations.values()):
        return plan
    uncalibrated = ranked_plan(replace(facts, calibrations={}))
    if not _has_fewer_bits(plan, uncalibrated):
        return plan
    try:
        smaller = _at_the_same_precision(uncalibrated, facts)
    except StokerError:
        return uncalibrated
    return uncalibrated if _has_fewer_bits(smaller, uncalibrated) else smaller


def _has_fewer_bits(plan: Plan, other: Plan) -> bool:
    is_smaller_file = plan.model.weights.stored_bytes < other.model.weights.stored_bytes
    return (
        is_smaller_file
        or plan.bits < other.bits
        or plan.setup.cache_bits < other.setup.cache_bits
        or plan.setup.value_bytes < other.setup.value_bytes
    )


def _at_the_same_precision(uncalibrated: Plan, facts: Facts) -> Plan:
    """Plan with the longest context that the calibration allows, or else with the shortest."""
    calibration, settings = calibration_for(uncalibrated.job, facts), uncalibrated.job.settings
    room = (
        min(calibration.most_memory or uncalibrated.available, uncalibrated.available)
        - calibration.unpredicted_bytes
    )
    context = uncalibrated.setup.context
    if not (settings.context or settings.cache_tokens):
        context = min(context, calibration.longest_context or context)
        while context > SHORTEST_CONTEXT and least_memory(uncalibrated, context).total > room:
            context = max(SHORTEST_CONTEXT, context // 2)
    reachable = replace(
        calibration,
        unpredicted_bytes=0,
        most_memory=max(room, least_memory(uncalibrated, context).total),
        longest_context=context,
        free_then=uncalibrated.job.device.memory_free,
    )
    key = (uncalibrated.model.origin.identity, uncalibrated.backend_name)
    plan = ranked_plan(replace(facts, calibrations={**facts.calibrations, key: reachable}))
    # A start stores its plan's calibration, and these limits are for this plan alone.
    return replace(plan, calibration=replace(calibration, unpredicted_bytes=0))
