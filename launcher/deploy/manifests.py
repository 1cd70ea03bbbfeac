"""The objects around the pod, and what the operator must do besides applying them."""

import shlex
from collections.abc import Iterator
from typing import Any

import yaml

from launcher.backend import PythonNeeds
from launcher.deploy import arguments
from launcher.deploy.pod import Json, device_resource, pod_template, sidecar_of, startup_seconds
from launcher.deploy.target import Target
from launcher.errors import usage_error
from launcher.flags import options
from launcher.planning.plan import Plan

DOWNLOAD_ALLOWANCE = 4 * 3600


def manifests(target: Target) -> list[Json]:
    is_spread = target.plan.setup.nodes > 1
    if len(target.plans) > 1 and (apart := next(filter(sidecar_of, target.plans), None)):
        message = (
            f"{apart.backend} runs in a container of its own, so it cannot share a pod with other models."
        )
        raise usage_error(message, f"Deploy {apart.name} alone, or on another --backend.")
    objects = [_leader_worker_set(target) if is_spread else _deployment(target), _service(target, is_spread)]
    if files := arguments.files(target):
        objects.insert(0, _object("v1", "ConfigMap", target.name, target, {"data": files}))
    return objects


def to_yaml(objects: list[Json], notes: list[str]) -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

        def represent_str(self, data: str) -> Any:
            if "\n" in data:
                return self.represent_scalar("tag:yaml.org,2002:str", data, "|")
            # Kubernetes reads words such as y, 1e3 and 0o7 as other types, and PyYAML would not quote them.
            is_plain = len(data) > 1 and data.lstrip("-/")[:1].isalpha()
            return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_plain else '"')

    Dumper.add_representer(str, Dumper.represent_str)
    comments = "".join(f"# {line}\n" for note in notes for line in note.splitlines())
    return comments + yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=200).rstrip("\n")


def caveats(target: Target) -> Iterator[str]:
    plan = target.plan
    for folder in () if target.model_claim else target.local_folders:
        yield f"The pod must find the model at {folder}: put it in the image, or use --model-claim."
    for draft in (each.draft.model.origin for each in target.plans if each.draft):
        if not draft.repo:
            yield f"The pod must find the draft at {draft.folder}: put it in the image, or give a Hub id."
    if sidecar := sidecar_of(plan):
        yield f"{plan.backend}'s image is built for root. If it fails without, it needs the baseline level."
        if "." not in sidecar.command[0].partition("/")[0]:
            yield f"{sidecar.command[0]} names no registry: give its full name with --engine-image."
    if plan.setup.device.kind == "npu":
        yield "The nodes need Ascend Docker Runtime: mounting the driver here would break `restricted`."
    if plan.setup.nodes > 1:
        yield "This needs the LeaderWorkerSet controller. Its pods trust the network: add a NetworkPolicy."
    if target.cache_claim and target.replicas * plan.setup.nodes > 1:
        yield f"The claim {target.cache_claim} must be ReadWriteMany, on a file system with locks."


def _build_arguments(target: Target) -> dict[str, str | None]:
    """For one image that runs every model."""
    plans, kind = target.plans, target.plan.setup.device.kind
    has_sidecar = sidecar_of(target.plan) is not None
    is_python = [isinstance(plan.support.needs, PythonNeeds) for plan in plans]
    unpickles = any(part.recipe.unpickle for plan in plans for part in plan.parts)
    install_options = options(
        quantize="4bit" if any(map(_quantizes_on_load, plans)) and not has_sidecar else None,
        trust_remote_code=any(plan.model.needs_code for plan in plans),
        from_source=any(plan.needs_source_build for plan in plans),
    )
    return {
        "BASE": "YOUR_ASCEND_IMAGE" if kind == "npu" else None,
        "ENGINES": "" if has_sidecar else " ".join(dict.fromkeys(plan.backend for plan in plans)),
        "PROFILE": None if has_sidecar or kind == "cpu" else target.settings.profile,
        "INSTALL_OPTIONS": " ".join(install_options) or None,
        "COMPILER": "yes" if kind in ("cuda", "rocm") and any(is_python) else None,
        "VULKAN": "yes" if kind in ("vulkan", "rocm") and not all(is_python) and not has_sidecar else None,
        "ADAPTERS": "yes" if any(plan.model.adapter for plan in plans) else None,
        "CONVERTER": "yes" if unpickles and (has_sidecar or kind == "npu") else None,
    }


def _quantizes_on_load(plan: Plan) -> bool:
    return plan.quantization in ("4bit", "8bit") and "4bit" in plan.support.quantizes


def setup_commands(target: Target) -> Iterator[str]:
    build, settings = _build_arguments(target), target.settings
    given = [f"{key}={value}" for key, value in build.items() if value is not None]
    flags = [word for pair in given for word in ("--build-arg", pair)]
    yield shlex.join(["docker", "build", *flags, "-t", target.image, "."])
    yield shlex.join(["docker", "push", target.image])
    if not settings.no_auth:
        namespace = ["-n", target.namespace] if target.namespace else []
        kubectl = shlex.join(["kubectl", *namespace, "create", "secret", "generic", target.secret_name])
        # Files, so that neither secret is in the process list.
        key, token = "api-key=<(openssl rand -hex 24)", 'hf-token=<(printf %s "$HF_TOKEN")'
        yield f"{kubectl} --from-file={key} --from-file={token}"


def _object(api_version: str, kind: str, name: str, target: Target, body: Json) -> Json:
    namespace = {"namespace": target.namespace} if target.namespace else {}
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, **namespace, "labels": target.labels},
        **body,
    }


def _rollout(target: Target) -> Json:
    """An extra pod during an update would wait for a spare accelerator, which there may never be."""
    surge = 0 if device_resource(target.plan) else 1
    return {"maxSurge": surge, "maxUnavailable": 1 - surge}


def _deployment(target: Target) -> Json:
    spec = {
        "replicas": target.replicas,
        "progressDeadlineSeconds": startup_seconds(target) + DOWNLOAD_ALLOWANCE,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": _rollout(target)},
        "selector": {"matchLabels": target.labels},
        "template": pod_template(target),
    }
    return _object("apps/v1", "Deployment", target.name, target, {"spec": spec})


def _leader_worker_set(target: Target) -> Json:
    # Every node runs the same command, and takes its rank from the controller's variables.
    group = {
        "size": target.plan.setup.nodes,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "workerTemplate": pod_template(target),
    }
    rollout = {"type": "RollingUpdate", "rollingUpdateConfiguration": _rollout(target)}
    spec = {"replicas": target.replicas, "rolloutStrategy": rollout, "leaderWorkerTemplate": group}
    return _object("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", target.name, target, {"spec": spec})


def _service(target: Target, is_spread: bool) -> Json:
    selector = target.labels | ({"leaderworkerset.sigs.k8s.io/worker-index": "0"} if is_spread else {})
    spec = {"selector": selector, "ports": [{"name": "http", "port": arguments.PORT, "targetPort": "http"}]}
    # That controller makes a Service of its own under the plain name.
    return _object(
        "v1", "Service", f"{target.name}-api" if is_spread else target.name, target, {"spec": spec}
    )
