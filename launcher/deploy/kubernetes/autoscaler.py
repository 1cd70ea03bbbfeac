"""A KEDA ScaledObject, which asks for (a query's value / its threshold) replicas."""

from collections.abc import Iterator

from launcher.deploy.kubernetes.rollout import load_seconds
from launcher.deploy.kubernetes.target import Json, Target
from launcher.planning.plan import Plan

MOST_CACHE_USE = 0.8
AVERAGED_OVER = "1m"
# Kubernetes allows no longer period and no longer window.
LONGEST_PERIOD, LONGEST_WINDOW = 1800, 3600
SHORTEST_WINDOW_DOWN = 300
LOADS_BEFORE_SCALING_DOWN = 4


def scaled_object(target: Target, workload: Json) -> Json:
    load = load_seconds(target)
    period = min(load, LONGEST_PERIOD)
    window_down = max(SHORTEST_WINDOW_DOWN, LOADS_BEFORE_SCALING_DOWN * load)
    behavior = {
        # At most a doubling, until the new pods have had time to take some of the load.
        "scaleUp": {
            "stabilizationWindowSeconds": 30,
            "policies": [{"type": "Percent", "value": 100, "periodSeconds": period}],
        },
        "scaleDown": {
            "stabilizationWindowSeconds": min(window_down, LONGEST_WINDOW),
            "policies": [{"type": "Pods", "value": 1, "periodSeconds": period}],
        },
    }
    spec = {
        "scaleTargetRef": {
            "apiVersion": workload["apiVersion"],
            "kind": workload["kind"],
            "name": target.name,
        },
        "minReplicaCount": target.options.replicas,
        "maxReplicaCount": target.options.max_replicas,
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
        "triggers": [trigger for plan in target.plans for trigger in _triggers(plan, target)],
    }
    return target.resource("keda.sh/v1alpha1", "ScaledObject", {"spec": spec})


def _triggers(plan: Plan, target: Target) -> Iterator[Json]:
    def total(metric: str) -> str:
        return f"sum(avg_over_time(stoker_{metric}{target.selector(plan)}[{AVERAGED_OVER}]))"

    def trigger(query: str, threshold: float) -> Json:
        # A missing metric is an error, and not a zero that would scale down.
        fields = {"query": query, "threshold": str(threshold), "ignoreNullValues": "false"}
        return {"type": "prometheus", "metadata": {"serverAddress": target.options.prometheus, **fields}}

    # By the waiting alone, the replicas that have just ended the wait would be removed again.
    slots = plan.setup.concurrency * plan.setup.copies
    yield trigger(f"{total('requests_waiting')} + {total('requests_running')}", slots)
    if plan.task == "generate":
        yield trigger(total("cache_usage_ratio"), MOST_CACHE_USE)
