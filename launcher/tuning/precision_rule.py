"""The rules of --prefer, for measured speeds: how much faster fewer bits must be to replace more."""

import math

from launcher.planning import preference
from launcher.tuning.candidates import Candidate
from launcher.tuning.search import LEAST_LEAD
from launcher.tuning.workloads import PROSE


def needed_lead(champion: Candidate, challenger: Candidate) -> float:
    """More bits win wherever fewer would not have, even though they are slower."""
    if challenger.plan.bits == champion.plan.bits:
        return LEAST_LEAD
    if challenger.plan.bits < champion.plan.bits:
        return _worth_fewer_bits(champion, challenger.plan.bits)
    return 1 / _worth_fewer_bits(challenger, champion.plan.bits)


def _worth_fewer_bits(precise: Candidate, fewer_bits: int) -> float:
    asked = precise.plan.job.preference
    rate = precise.speed(PROSE) or 0
    if asked == "quality":
        return math.inf
    if asked == "speed" or (asked == "throughput" and fewer_bits >= 8):
        return preference.NOTICEABLY_FASTER
    if precise.plan.model.weights.parameters < preference.SMALLEST_TO_QUANTIZE:
        return math.inf
    if rate < preference.READABLE_SPEED:
        return preference.NOTICEABLY_FASTER
    if fewer_bits >= 8 and rate < preference.FAST_BY_ANY_MEASURE:
        return preference.CLEARLY_FASTER
    return math.inf
