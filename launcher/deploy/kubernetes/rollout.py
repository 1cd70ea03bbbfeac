"""How pods are replaced, and how long their start and their stop may take."""

import math

from launcher.deploy.kubernetes.model_places import download_bytes
from launcher.deploy.kubernetes.resources import has_memory_for_two
from launcher.deploy.kubernetes.storage import has_cache_on_one_node
from launcher.deploy.kubernetes.target import Json, Target
from launcher.planning.plan import Plan
from launcher.units import MIB

# Rough, and on the slow side: a window that is too short adds pods while the last ones still load.
DOWNLOAD_RATE, CONVERSION_RATE, LOADING_RATE = 100 * MIB, 100 * MIB, 300 * MIB  # bytes a second
ENGINE_START_SECONDS = {"cpu": 30}
ACCELERATOR_START_SECONDS = 180  # the image's pull, compiling and graph capture
SCHEDULING_SECONDS = 300  # for a new node, and its first pull of the image
ENDPOINT_REMOVAL = 5  # seconds for the Service to stop sending requests before the drain begins
SHORTEST_DRAIN, LONGEST_DRAIN = 600, 1800
SLOWDOWN_UNDER_LOAD = 2


def surges(target: Target) -> bool:
    """Whether a new pod starts before an old one stops. By default not if it might never find a place."""
    if target.options.surge is not None:
        return target.options.surge
    return target.is_on_cpu and (has_memory_for_two(target) or not has_cache_on_one_node(target))


def rolling_update(target: Target) -> Json:
    surge = int(surges(target))
    return {"maxSurge": surge, "maxUnavailable": 1 - surge}


def strategy(target: Target) -> Json:
    if target.most_replicas == 1 and not surges(target):
        # With `maxUnavailable: 1`, a Deployment of one replica would be Available without a pod.
        return {"type": "Recreate"}
    return {"type": "RollingUpdate", "rollingUpdate": rolling_update(target)}


def load_seconds(target: Target, is_first: bool = False) -> int:
    """An estimate of the time from a new pod to its first answer. The first pod finds an empty cache."""
    kinds = [plan.setup.device.kind for plan in target.plans]
    seconds = sum(ENGINE_START_SECONDS.get(kind, ACCELERATOR_START_SECONDS) for kind in kinds)
    seconds += sum(plan.memory.weights * len(plan.setup.devices) for plan in target.plans) // LOADING_RATE
    if is_first or not target.has_cache_claim:
        seconds += download_bytes(target) // DOWNLOAD_RATE
        seconds += sum(plan.conversion.disk for plan in target.plans) // CONVERSION_RATE
    return 30 * math.ceil(seconds / 30)


def startup_seconds(target: Target) -> int:
    """How long the startup probe waits: longer than our own deadlines, which name a bad start's cause."""
    starts = sum(plan.job.settings.start_timeout for plan in target.plans)
    return math.ceil(2 * starts + target.settings.lock_timeout)


def drain_seconds(target: Target) -> float:
    """The pod's --drain-timeout. By default the longest reply can finish; an idle pod stops at once."""
    replies = [_longest_reply_seconds(plan) for plan in target.plans if plan.task == "generate"]
    if "drain_timeout" in target.settings.model_fields_set or not replies:
        return target.settings.drain_timeout
    return min(max(SHORTEST_DRAIN, 60 * math.ceil(max(replies) / 60)), LONGEST_DRAIN)


def _longest_reply_seconds(plan: Plan) -> float:
    if not plan.speed or not plan.speed.low:
        return LONGEST_DRAIN
    return SLOWDOWN_UNDER_LOAD * plan.setup.context / plan.speed.low


def grace_seconds(target: Target) -> int:
    engine_stop = max(plan.preview().stop_seconds for plan in target.plans)
    return math.ceil(ENDPOINT_REMOVAL + drain_seconds(target) + engine_stop + 5)


def progress_deadline(target: Target) -> int:
    """The time after which a rollout is reported as failed. It still goes on, and may yet succeed."""
    every_settings = [plan.job.settings for plan in target.plans]
    asked = sum(each.start_timeout for each in every_settings if "start_timeout" in each.model_fields_set)
    start = SCHEDULING_SECONDS + max(2 * load_seconds(target, is_first=True), math.ceil(asked))
    # Without a surge, the new pod first waits for the old one's requests.
    return start if surges(target) else max(start, grace_seconds(target))
