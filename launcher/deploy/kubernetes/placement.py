"""Where pods are scheduled, by the labels that say which card a node has, and how many may be evicted."""

import re
from dataclasses import dataclass

from launcher.deploy.kubernetes.resources import device_resource
from launcher.deploy.kubernetes.rollout import surges
from launcher.deploy.kubernetes.storage import has_cache_on_one_node
from launcher.deploy.kubernetes.target import Json, Target
from launcher.hardware.machine import Device

NVIDIA_PRODUCT = "nvidia.com/gpu.product"  # from NVIDIA's feature discovery
AMD_PRODUCT = "amd.com/gpu.product-name"  # from AMD's node labeller
GKE_ACCELERATOR = "cloud.google.com/gke-accelerator"
INSTANCE_TYPE = "node.kubernetes.io/instance-type"  # on AWS and Azure it implies the card
HOSTNAME = "kubernetes.io/hostname"
SPREAD_OVER = (HOSTNAME, "topology.kubernetes.io/zone")


@dataclass(frozen=True)
class Card:
    """A card's values for each label, with spaces between. Variants with no less memory count too."""

    products: str = ""
    on_gke: str = ""
    on_aws: str = ""
    on_azure: str = ""


def _sizes(
    family: str, sizes: str = "xlarge 2xlarge 4xlarge 8xlarge 12xlarge 16xlarge 24xlarge 48xlarge"
) -> str:
    return " ".join(f"{family}.{size}" for size in sizes.split())


CARDS = {
    "NVIDIA B200": Card(on_gke="nvidia-b200", on_aws="p6-b200.48xlarge"),
    "NVIDIA H200": Card(
        "NVIDIA-H200-NVL", "nvidia-h200-141gb", "p5e.48xlarge p5en.48xlarge", "Standard_ND96isr_H200_v5"
    ),
    "NVIDIA H100 80GB HBM3": Card(
        "NVIDIA-H100-PCIe NVIDIA-H100-NVL",
        "nvidia-h100-80gb nvidia-h100-mega-80gb",
        "p5.4xlarge p5.48xlarge",
        "Standard_ND96isr_H100_v5 Standard_NC40ads_H100_v5 Standard_NC80adis_H100_v5",
    ),
    "NVIDIA A100-SXM4-80GB": Card(
        "NVIDIA-A100-80GB-PCIe",
        "nvidia-a100-80gb",
        "p4de.24xlarge",
        " ".join(f"Standard_{size}_A100_v4" for size in ("ND96amsr", "NC24ads", "NC48ads", "NC96ads")),
    ),
    "NVIDIA L40S": Card(on_aws=_sizes("g6e")),
    "NVIDIA L4": Card(on_gke="nvidia-l4", on_aws=_sizes("g6")),
    "NVIDIA A10": Card(
        "NVIDIA-A10G", on_aws=_sizes("g5"), on_azure="Standard_NV36ads_A10_v5 Standard_NV72ads_A10_v5"
    ),
    "Tesla T4": Card(
        on_gke="nvidia-tesla-t4",
        on_aws=_sizes("g4dn", "xlarge 2xlarge 4xlarge 8xlarge 12xlarge 16xlarge metal"),
        on_azure=" ".join(f"Standard_NC{cores}as_T4_v3" for cores in (4, 8, 16, 64)),
    ),
    "Tesla V100-SXM2-16GB": Card(
        "Tesla-V100-PCIE-16GB Tesla-V100-SXM2-32GB",
        "nvidia-tesla-v100",
        _sizes("p3", "2xlarge 8xlarge 16xlarge"),
    ),
    "AMD Instinct MI300X": Card("AMD_Instinct_MI300X_OAM", on_azure="Standard_ND96isr_MI300X_v5"),
}


def labels_of(device: Device) -> dict[str, list[str]]:
    """The labels of a node with this card, and their values. Empty for a partition, or another maker."""
    if device.kind not in ("cuda", "rocm") or device.partition:
        return {}
    card = CARDS.get(device.name, Card())
    product, space = (NVIDIA_PRODUCT, "-") if device.kind == "cuda" else (AMD_PRODUCT, "_")
    own = space.join(re.sub(r"[^\w. -]", "", device.name, flags=re.A).split())[:63].strip("-._")
    found = {
        product: f"{own} {card.products}",
        GKE_ACCELERATOR: card.on_gke,
        INSTANCE_TYPE: f"{card.on_aws} {card.on_azure}",
    }
    return {label: values.split() for label, values in found.items() if values.strip()}


def placement(target: Target) -> Json:
    """The scheduling fields of a pod's spec."""
    fields: Json = {
        "nodeSelector": dict(label.split("=") for label in target.options.node_selector),
        "affinity": {},
        "tolerations": _tolerations(target),
    }
    if not target.options.node_selector and (labels := labels_of(target.plan.setup.device)):
        # Terms are alternatives. The expressions inside one would all have to hold.
        terms = [
            {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}
            for key, values in labels.items()
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        fields["affinity"]["nodeAffinity"] = required
    if _shares_a_claim_on_one_node(target):
        # Only preferred: a pod on a node that has failed must not hold the next one there.
        beside = {"labelSelector": {"matchLabels": target.labels}, "topologyKey": HOSTNAME}
        preferred = [{"weight": 100, "podAffinityTerm": beside}]
        fields["affinity"]["podAffinity"] = {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
    elif target.most_replicas > 1 and not target.spans_nodes:  # The nodes of one model belong close together.
        fields["topologySpreadConstraints"] = spread(target.labels, "pod-template-hash")
    return fields


def spread(pods: dict[str, str], *revision_labels: str) -> list[Json]:
    """Constraints that spread pods over nodes and zones; with such labels, each revision by itself."""
    by_revision = {"matchLabelKeys": list(revision_labels)} if revision_labels else {}
    return [
        {
            "maxSkew": 1,
            "topologyKey": key,
            "whenUnsatisfiable": "ScheduleAnyway",  # A free card anywhere is better than none.
            "labelSelector": {"matchLabels": pods},
            **by_revision,
        }
        for key in SPREAD_OVER
    ]


def _shares_a_claim_on_one_node(target: Target) -> bool:
    """Whether two pods run at once with a claim that is, or may be, ReadWriteOnce."""
    if target.most_pods > 1:
        return has_cache_on_one_node(target)
    has_own_claim = bool(target.options.cache_claim or target.options.model_claim)
    return surges(target) and (has_cache_on_one_node(target) or has_own_claim)


def _tolerations(target: Target) -> list[Json]:
    resource = device_resource(target.plan)
    usual = [f"{resource}:NoSchedule"] if resource else []
    return list(map(toleration, dict.fromkeys([*usual, *target.options.toleration])))


def toleration(taint: str) -> Json:
    """From KEY[=VALUE][:EFFECT]. What is left out matches anything."""
    pair, _, effect = taint.partition(":")
    key, has_value, value = pair.partition("=")
    fields = (
        {"key": key, "operator": "Equal", "value": value} if has_value else {"key": key, "operator": "Exists"}
    )
    return fields | {"effect": effect} if effect else fields


def disruption_budget(target: Target, name: str, pods: dict[str, str]) -> Json:
    spec = {
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",  # A pod that cannot start must not block a node's drain.
        "selector": {"matchLabels": pods},
    }
    return target.resource("policy/v1", "PodDisruptionBudget", {"spec": spec}, name)
