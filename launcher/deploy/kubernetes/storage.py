"""What a pod writes to its cache, and the claim that keeps it."""

import math

from launcher.backend.swapping import state_folder_bound
from launcher.deploy.kubernetes.model_places import download_bytes
from launcher.deploy.kubernetes.resources import quantity, sidecar_of
from launcher.deploy.kubernetes.target import Json, Target
from launcher.units import GIB

CACHE_FOLDER = "/cache"
SCRATCH = GIB  # logs, /tmp, and the first compiled kernels
KERNELS = 4 * GIB  # what an accelerator's engine compiles over several releases
REVISIONS_KEPT = 2  # A rollout downloads the next revision while the last one is in use.
CLAIM_STEP = 8 * GIB  # A small change of the plan keeps the claim.


def _model_bytes(target: Target) -> int:
    """The downloads and prepared copies. A model that is read in place takes nothing."""
    written = download_bytes(target) + sum(part.recipe.disk_bytes for part in target.parts)
    if sidecar_of(target.plan):  # It is given a copy without links.
        written += target.plan.model.weights.stored_bytes
    return written


def _other_bytes(target: Target) -> int:
    return SCRATCH + (state_folder_bound(target.settings) if target.settings.state_folder else 0)


def ephemeral_bytes(target: Target) -> int:
    """What a pod writes to its node's disk."""
    return SCRATCH if target.has_cache_claim else _model_bytes(target) + _other_bytes(target)


def least_cache_bytes(target: Target) -> int:
    return _model_bytes(target) + _other_bytes(target)


def planned_cache_bytes(target: Target) -> int:
    needed = REVISIONS_KEPT * _model_bytes(target) + _other_bytes(target)
    if not target.is_on_cpu:
        needed += KERNELS
    return CLAIM_STEP * math.ceil(needed / CLAIM_STEP)


def access_mode(target: Target) -> str:
    return target.options.cache_access or ("ReadWriteMany" if target.most_pods > 1 else "ReadWriteOnce")


def has_cache_on_one_node(target: Target) -> bool:
    """Whether the printed claim can be mounted on only one node at a time."""
    return target.options.prints_cache_claim and access_mode(target) == "ReadWriteOnce"


def cache_claim_name(target: Target) -> str | None:
    """A claim cannot shrink or change its mode, so a plan that needs another one gives it another name."""
    options = target.options
    if options.cache_claim or not options.prints_cache_claim:
        return options.cache_claim
    words = [target.name, "cache" if has_cache_on_one_node(target) else "shared-cache"]
    if not options.cache_size:
        words.append(f"{planned_cache_bytes(target) // GIB}gi")
    return "-".join(words)


def cache_claim(target: Target) -> Json:
    size = target.options.cache_size or planned_cache_bytes(target)
    spec: Json = {
        "accessModes": [access_mode(target)],
        "resources": {"requests": {"storage": quantity(size)}},
    }
    if target.options.storage_class:
        spec["storageClassName"] = target.options.storage_class
    return target.resource("v1", "PersistentVolumeClaim", {"spec": spec}, cache_claim_name(target))
