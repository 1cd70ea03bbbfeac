"""Where a pod finds each model: in a store, on the model's claim, or in the image."""

import os
from pathlib import Path

from launcher.deploy.kubernetes.target import Target
from launcher.errors import usage_error
from launcher.models.origin import Origin
from launcher.planning.plan import Plan
from launcher.stores.remote_store import RemoteStore
from launcher.stores.table import stores_of

CLAIM_FOLDER = Path("/models")  # where the claim is mounted, with --model-path
# A mount there would hide the pod's own files.
SYSTEM_FOLDERS = ("/", "/cache", "/etc", "/opt", "/tmp", "/usr")


def origins(target: Target) -> list[Origin]:
    return [origin for part in target.parts for origin in part.model.origins]


def folders_in_the_pod(target: Target) -> dict[str, Path]:
    """The folder of each model that the pod does not download, by its `Origin.location`.

    --model-path moves the folders of this machine. If there are none, it holds copies of the remote models.
    """
    local = {origin.location: origin.folder for origin in origins(target) if not origin.snapshot}
    path = target.options.model_path
    if not path:
        return local
    root = CLAIM_FOLDER / path.lstrip("/") if target.options.model_claim else Path(path)
    locations = list(local or dict.fromkeys(plan.model.origin.location for plan in target.plans))
    if len(locations) == 1:
        return {locations[0]: root}
    folders = {location: root / os.path.basename(location) for location in locations}
    if len(set(folders.values())) < len(folders):
        message = (
            f"--model-path holds the models side by side, and two have one name: {', '.join(locations)}."
        )
        raise usage_error(message, "Rename one of the folders.")
    return folders


def claim_mount(target: Target) -> str | None:
    """Where --model-claim is mounted. Without --model-path, that is where the models lie on this machine.

    The whole claim is mounted, and not a subPath, since a model's files may be links to another folder.
    """
    if not target.options.model_claim:
        return None
    if target.options.model_path:
        return str(CLAIM_FOLDER)
    local = [origin.folder for plan in target.plans for origin in plan.model.origins if not origin.snapshot]
    if not local:
        return None
    root = os.path.commonpath(local)
    if root in SYSTEM_FOLDERS:
        message = f"--model-claim would be mounted at {root}, the folder that holds the models here."
        raise usage_error(message, "Say where they lie on the claim, with --model-path.")
    return root


def location_in_the_pod(origin: Origin, target: Target) -> str:
    return str(folders_in_the_pod(target).get(origin.location, origin.location))


def is_downloaded(origin: Origin, target: Target) -> bool:
    return origin.location not in folders_in_the_pod(target)


def revision_in_the_pod(origin: Origin, target: Target) -> str | None:
    return origin.revision if is_downloaded(origin, target) else None


def model_reference(plan: Plan, target: Target) -> str:
    """The pod's MODEL argument."""
    origin = plan.model.origin
    location = location_in_the_pod(origin, target)
    if plan.model.weights.format != "gguf":
        return location
    file = plan.model.weights.files[0]
    if location.endswith(f"/{file}"):
        return location
    return f"{location}:{file}" if is_downloaded(origin, target) else str(Path(location, file))


def download_bytes(target: Target) -> int:
    """What a pod with an empty cache downloads."""
    models = [part.model for part in target.parts]
    return sum(model.weights.stored_bytes for model in models if is_downloaded(model.origins[-1], target))


def stores(target: Target) -> list[RemoteStore]:
    """Those that the pod may download from."""
    return stores_of(origin for origin in origins(target) if is_downloaded(origin, target))


def server_uses_network(target: Target) -> bool:
    """Whether the server may still fetch something, once the init container has run."""
    return target.settings.allow_image_urls or any(plan.needs_code for plan in target.plans)


def pod_uses_network(target: Target) -> bool:
    return server_uses_network(target) or any(is_downloaded(origin, target) for origin in origins(target))
