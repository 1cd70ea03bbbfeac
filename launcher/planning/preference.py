"""The rules of --prefer: when a plan gives up bits, or changes its engine, to be faster.

A plan goes by the speed estimate alone, so that it is the same at each start. Only `serve tune` measures.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from launcher.backend import Job
from launcher.planning.fit.capacity import PERSONAL_CONCURRENCY
from launcher.planning.plan import Plan
from launcher.planning.speed import estimate_speed
from launcher.planning.variants import AS_PUBLISHED, Variants

# Tokens a second for one client.
READABLE_SPEED = 20  # `balanced` takes fewer than 8 bits only below this.
FAST_ALREADY = 50  # From here on it keeps the bits, unless 4 bits would be over twice as fast.
FAST_BY_ANY_MEASURE = 100  # From here on it keeps them even then.
# Ratios of speeds.
CLEARLY_FASTER = 1.3
NOTICEABLY_FASTER = 1.05
SMALLEST_TO_QUANTIZE = 10**9  # parameters; smaller models lose the most from it
BITS_BELOW_EIGHT = (6, 5, 4)
MOST_IN_A_SMALL_BATCH = 16  # Up to so many requests, reading the weights still takes most of a step.
# Bytes a second, to compare plans on a chip whose bandwidth is not known.
USUAL_BANDWIDTH = 400 * 10**9
USUAL_INTEGRATED_BANDWIDTH = 100 * 10**9


def serves_many(job: Job) -> bool:
    """Whether engines are ranked by their speed under load."""
    return job.preference == "throughput" or (job.settings.asked_concurrency or 0) > PERSONAL_CONCURRENCY


def preferred_plan(variants: Variants) -> Plan:
    """The plan that the preference in force chooses. An embedder or a reranker always keeps its bits."""
    first = variants.first
    rule = RULES.get(first.job.preference)
    # An engine without an estimate cannot be compared. But if it quantises as it loads, it is slow.
    is_comparable = rate(first) or first.setup.quantize
    return rule(variants) if rule and is_comparable and not first.model.pooling else first


def rate(plan: Plan) -> float:
    """The middle of the plan's estimate, in tokens a second. 0 if its engine gives none."""
    speed = plan.speed
    if speed is None:
        usual = USUAL_INTEGRATED_BANDWIDTH if plan.setup.device.integrated else USUAL_BANDWIDTH
        devices = tuple(replace(device, bandwidth=usual) for device in plan.setup.devices)
        speed = estimate_speed(plan.backend, plan.job, plan.support, replace(plan.setup, devices=devices))
    return (speed.low + speed.high) / 2 if speed else 0


def _balanced(variants: Variants) -> Plan:
    first = variants.first
    if first.model.weights.parameters < SMALLEST_TO_QUANTIZE or rate(first) >= FAST_BY_ANY_MEASURE:
        return first
    bits = _balanced_bits(variants)
    fastest = _fastest_at(variants, bits)
    # An engine that is somewhat slower will do, unless it falls short of a mark that the fastest reaches.
    marks = [fastest / CLEARLY_FASTER, _fastest_at(variants, 4) / 2, READABLE_SPEED]
    enough = max(mark for mark in marks if mark <= fastest)
    good = [plan for plan in _worth_the_wait(variants, bits) if rate(plan) >= enough]
    if not fastest or (bits == AS_PUBLISHED and any(plan is first for plan in good)):
        return first
    return min(good, key=lambda plan: _cost(plan, first))


def _balanced_bits(variants: Variants) -> int:
    """It goes by the fastest engine at each precision, so installing one does not change the answer."""
    bits = variants.bits_of(variants.first)
    speed = _fastest_at(variants, bits)
    if bits > 8 and speed < FAST_BY_ANY_MEASURE:
        at_eight = _fastest_at(variants, 8)
        is_clearly_faster = speed < FAST_ALREADY and at_eight >= CLEARLY_FASTER * speed
        if at_eight > speed and (is_clearly_faster or 2 * speed < _fastest_at(variants, 4)):
            bits = 8
            speed = at_eight
    for fewer in BITS_BELOW_EIGHT:
        if speed < READABLE_SPEED and _fastest_at(variants, fewer) > NOTICEABLY_FASTER * speed:
            bits = fewer
            speed = _fastest_at(variants, fewer)
    return bits


def _fastest_at(variants: Variants, bits: int) -> float:
    return max(map(rate, _worth_the_wait(variants, bits)), default=0)


def _worth_the_wait(variants: Variants, bits: int) -> list[Plan]:
    """An engine that takes minutes to build, while another could start, is only for a model that is slow."""
    first = variants.first
    is_slow = rate(first) < READABLE_SPEED
    return [plan for plan in variants.at(bits) if is_slow or plan is first or not plan.awaits_install_request]


def _cost(plan: Plan, first: Plan) -> tuple[bool, bool, bool, int, float]:
    """A sort key for plans that are all fast enough."""
    has_less_context = plan.setup.context < first.setup.context
    devices = len(plan.setup.devices)
    return has_less_context, bool(plan.download_bytes), bool(plan.to_install), devices, -rate(plan)


def _speed(variants: Variants) -> Plan:
    first = variants.first
    every_bits = {variants.bits_of(first), 8, *BITS_BELOW_EIGHT}
    plans = [first, *(plan for bits in sorted(every_bits) for plan in variants.at(bits))]
    fastest = max(map(rate, plans))
    level = [plan for plan in plans if rate(plan) * NOTICEABLY_FASTER >= fastest]
    return min(level, key=lambda plan: (plan is not first, len(plan.setup.devices), -rate(plan)))


def _throughput(variants: Variants) -> Plan:
    first = variants.first
    fast_quantize = first.support.fast_quantize
    if fast_quantize and not first.quantization:
        plans = variants.at(int(fast_quantize[0]))
        return next((plan for plan in plans if plan.backend is first.backend), first)
    if first.setup.device.kind == "cpu":  # A batch is bound by computing there, and fewer bits do not help.
        plans = _worth_the_wait(variants, variants.bits_of(first))
        return max([first, *plans], key=lambda plan: plan.backend.speed_for(plan.job))
    return _balanced(variants) if first.setup.concurrency <= MOST_IN_A_SMALL_BATCH else first


RULES: dict[str, Callable[[Variants], Plan]] = {
    "balanced": _balanced,
    "speed": _speed,
    "throughput": _throughput,
}


def may_stand_in(copy: Plan, own: Plan) -> bool:
    """Whether a published quantisation serves the preference as well as the one that `own` would make."""
    preference = own.job.preference
    if own.abilities - copy.abilities:
        return False
    if serves_many(own.job) and copy.backend.speed_for(copy.job) < own.backend.speed_for(own.job):
        return False
    if preference == "quality":
        return True
    if preference != "speed" and own.aim and copy.bits < 8 <= own.bits:
        return False
    if preference != "speed" and not copy.download_bytes:  # It has been served before.
        return 2 * rate(copy) >= rate(own)
    return rate(copy) * CLEARLY_FASTER >= rate(own)


def lead_worth_fewer_bits(precise: Plan, measured_rate: float, fewer_bits: int) -> float:
    """For `serve tune`: how many times as fast fewer bits must be, to replace a plan with this rate.

    It compares two measured plans, so it cannot ask, as `_balanced_bits` does, what 4 bits would give.
    """
    preference = precise.job.preference
    if preference == "quality":
        return math.inf
    if preference == "speed" or (preference == "throughput" and fewer_bits >= 8):
        return NOTICEABLY_FASTER
    if precise.model.weights.parameters < SMALLEST_TO_QUANTIZE:
        return math.inf
    if measured_rate < READABLE_SPEED:
        return NOTICEABLY_FASTER
    if fewer_bits >= 8 and measured_rate < FAST_BY_ANY_MEASURE:
        return CLEARLY_FASTER
    return math.inf
