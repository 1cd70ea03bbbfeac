"""Where pods are scheduled, and how many may be evicted at once."""

from launcher.deploy.kubernetes.node_labels import labels_of
from launcher.deploy.kubernetes.target import Json, Target

SPREAD_OVER = ("kubernetes.io/hostname", "topology.kubernetes.io/zone")


def placement(target: Target) -> Json:
    """The scheduling fields of a pod's spec."""
    fields: Json = {"nodeSelector": dict(target.node_selector)}
    if not target.node_selector and (labels := labels_of(target.plan.setup.device)):
        # Terms are alternatives. The expressions inside one would all have to hold.
        terms = [
            {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}
            for key, values in labels.items()
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        fields["affinity"] = {"nodeAffinity": required}
    if target.most_replicas > 1 and not target.spans_nodes:  # The nodes of one model belong close together.
        fields["topologySpreadConstraints"] = [
            {
                "maxSkew": 1,
                "topologyKey": key,
                "whenUnsatisfiable": "ScheduleAnyway",  # A free card anywhere is better than none.
                "labelSelector": {"matchLabels": target.labels},
                "matchLabelKeys": ["pod-template-hash"],
            }
            for key in SPREAD_OVER
        ]
    return fields


def disruption_budget(target: Target) -> Json:
    spec = {
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",  # A pod that cannot start must not block a node's drain.
        "selector": {"matchLabels": target.labels},
    }
    return target.resource("policy/v1", "PodDisruptionBudget", {"spec": spec})
