"""Keeps acme/smol and other/smol, whose objects are both called smol, from replacing each other.

An immutable ConfigMap records whose name it is. The API server refuses the other model's ConfigMap,
and that model's pods cannot start, because they mount a key that is not there.
"""

import re

from launcher.deploy.kubernetes.target import Json, Target
from launcher.files import digest

FOLDER = "/etc/stoker-name"


def is_guarded(target: Target) -> bool:
    """Whether the name leaves out a part of the model's, and the user did not choose it."""
    return "/" in target.plans[0].name and not target.options.deployment_name


def _name(target: Target) -> str:
    return f"{target.name}-name-owner"


def _key(target: Target) -> str:
    model = target.plans[0].name.lower()  # The hubs do not tell names apart by their letter case.
    readable = re.sub(r"[^a-z0-9]+", "-", model)[-100:]
    return f"{readable}-{digest(model)[:6]}"


def guard(target: Target) -> Json:
    advice = "To deploy another model beside this one, or in its place, give `serve k8s` a --deployment-name."
    return target.resource(
        "v1", "ConfigMap", {"immutable": True, "data": {_key(target): advice}}, _name(target)
    )


def guard_volume(target: Target) -> Json:
    return {"configMap": {"name": _name(target), "items": [{"key": _key(target), "path": "owner"}]}}
