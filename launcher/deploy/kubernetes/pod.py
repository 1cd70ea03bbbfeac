"""The pod: an init container that prepares the model, the server, and for some engines a second container."""

import math

from launcher.backend import Launch
from launcher.deploy.kubernetes import model_places, name_guard, resources, storage, variables
from launcher.deploy.kubernetes import pod_arguments as arguments
from launcher.deploy.kubernetes.placement import placement
from launcher.deploy.kubernetes.resources import SIDECAR_PORT
from launcher.deploy.kubernetes.rollout import ENDPOINT_REMOVAL, grace_seconds, startup_seconds
from launcher.deploy.kubernetes.target import Json, Target
from launcher.files import digest

USER = 10001
ASCEND_DEVICE_GROUP = 1000  # HwHiAiUser, which owns /dev/davinci*
PROBE_PERIOD = 5
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
KILL_A_HUNG_ONE = {"terminationGracePeriodSeconds": 30}  # The pod's own is for requests that can finish.
# A whole folder, since the kubelet never updates a subPath.
KEY_MOUNT = {"name": "key", "mountPath": arguments.KEY_FOLDER, "readOnly": True}
GUARD_MOUNT = {"name": "name-owner", "mountPath": name_guard.FOLDER, "readOnly": True}


def pod_template(target: Target) -> Json:
    options = target.options
    prepared = digest(arguments.prepare_arguments(target, None))
    ready_folder = f"{storage.CACHE_FOLDER}/models/{target.name}-{prepared}"
    sidecar = resources.sidecar_of(target.plan, ready_folder)
    volumes, mounts = _shared_volumes(target)
    preparer_mounts = list(mounts)
    server_mounts = list(mounts)
    if name_guard.is_guarded(target):
        volumes.append({"name": GUARD_MOUNT["name"], **name_guard.guard_volume(target)})
        preparer_mounts.append(GUARD_MOUNT)
    if not target.settings.no_auth:
        volumes.append(key_volume(target))
        server_mounts.append(KEY_MOUNT)
    containers = [_server(target, server_mounts, sidecar)]
    if sidecar:
        containers.append(_sidecar(target, sidecar, mounts))
    spec = {
        **shared_spec(target),
        "runtimeClassName": options.runtime_class,
        "serviceAccountName": options.service_account,
        "automountServiceAccountToken": False,  # A cloud's workload identity mounts a token of its own.
        "terminationGracePeriodSeconds": grace_seconds(target),
        **placement(target),
        "initContainers": [_preparer(target, preparer_mounts, ready_folder if sidecar else None)],
        "containers": containers,
        "volumes": volumes,
    }
    if groups := _device_groups(target):
        spec["securityContext"]["supplementalGroups"] = groups
    return {"metadata": _metadata(target), "spec": _without_empty(spec)}


def shared_spec(target: Target) -> Json:
    """The fields of every pod that runs the user's image."""
    security = {
        "runAsNonRoot": True,
        "runAsUser": USER,
        "runAsGroup": USER,
        "fsGroup": USER,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    logins = [{"name": name} for name in dict.fromkeys(target.options.pull_secret)]
    return _without_empty(
        {"securityContext": security, "imagePullSecrets": logins, "enableServiceLinks": False}
    )


def key_volume(target: Target) -> Json:
    """The Secret's API keys as a file, which the kubelet rewrites when they change."""
    items = [{"key": arguments.API_KEY, "path": arguments.API_KEY}]
    secret = {"secretName": target.secret_name, "items": items, "defaultMode": 0o440}
    return {"name": KEY_MOUNT["name"], "secret": secret}


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, {}, [])}


def _metadata(target: Target) -> Json:
    metadata = {"labels": target.labels}
    if target.options.service_account:
        for store in model_places.stores(target):
            metadata["labels"] |= store.identity_labels
    if files := arguments.files(target):  # With the digest, a change of the files replaces the pods.
        metadata["annotations"] = {"stoker/files": digest(files)}
    return metadata


def _device_groups(target: Target) -> list[int]:
    usual = [ASCEND_DEVICE_GROUP] if target.plan.setup.device.kind == "npu" else []
    return list(dict.fromkeys(target.options.device_group)) or usual


def _shared_volumes(target: Target) -> tuple[list[Json], list[Json]]:
    """The volumes that all containers mount, and their mounts."""
    volumes: list[Json] = []
    mounts: list[Json] = []

    def add(name: str, path: str, source: Json, **mount: bool) -> None:
        volumes.append({"name": name, **source})
        mounts.append({"name": name, "mountPath": path, **mount})

    def claim(name: str | None) -> Json:
        return {"persistentVolumeClaim": {"claimName": name}} if name else {"emptyDir": {}}

    cache_claim = storage.cache_claim_name(target)
    shared_memory = resources.quantity(resources.shared_memory(target.joint))
    add("cache", storage.CACHE_FOLDER, claim(cache_claim))
    add("tmp", "/tmp", {"emptyDir": {}})
    add("shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}})
    if path := model_places.claim_mount(target):
        if target.options.model_claim == cache_claim:  # The kubelet cannot mount one claim as two volumes.
            mounts.append({"name": "cache", "mountPath": path, "readOnly": True})
        else:
            add("model", path, claim(target.options.model_claim), readOnly=True)
    if arguments.files(target):
        add("files", arguments.FOLDER, {"configMap": {"name": target.name}})
    return volumes, mounts


def _container(name: str, image: str, args: list[str], env: list[Json], target: Target) -> Json:
    fields = {
        "name": name,
        "image": image,
        "args": list(map(variables.literal, args)),
        "env": env,
        "envFrom": variables.environment_sources(target),
        "securityContext": {**RESTRICTED, "readOnlyRootFilesystem": True},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return _without_empty(fields)


def _preparer(target: Target, mounts: list[Json], out: str | None) -> Json:
    args = arguments.prepare_arguments(target, out)
    env = variables.environment(target, uses_network=True)
    return {
        **_container("prepare", target.options.image, args, env, target),
        "volumeMounts": mounts,
        "resources": resources.preparer_resources(target, storage.ephemeral_bytes(target)),
    }


def readiness_path(target: Target) -> str:
    """With no other replica to turn to, one model's restart must not cut the others off."""
    return "/readyz?any" if len(target.plans) > 1 and target.most_replicas <= 1 else "/readyz"


def _server(target: Target, mounts: list[Json], sidecar: Launch | None) -> Json:
    def probe(path: str, failures: int) -> Json:
        return {
            "httpGet": {"path": path, "port": "http"},
            "periodSeconds": PROBE_PERIOD,
            "timeoutSeconds": 3,
            "failureThreshold": failures,
        }

    args = arguments.attach_arguments(target, SIDECAR_PORT) if sidecar else arguments.serve_arguments(target)
    env = variables.environment(target, model_places.server_uses_network(target))
    if target.has_cache_claim and not target.is_on_cpu:
        # The drivers keep their compiled kernels and shaders in the home folder.
        env += variables.as_env({"HOME": storage.CACHE_FOLDER})
    return {
        **_container("server", target.options.image, args, env, target),
        "volumeMounts": mounts,
        "ports": [{"name": "http", "containerPort": arguments.PORT}],
        "resources": resources.gateway_resources(target) if sidecar else resources.engine_resources(target),
        "startupProbe": probe("/readyz", math.ceil(startup_seconds(target) / PROBE_PERIOD)),
        "readinessProbe": probe(readiness_path(target), 1),
        # A dead engine is restarted by the launcher, which exits if that keeps failing.
        "livenessProbe": probe("/livez", 6) | KILL_A_HUNG_ONE,
        "lifecycle": {"preStop": {"sleep": {"seconds": ENDPOINT_REMOVAL}}},
    }


def _sidecar(target: Target, launch: Launch, mounts: list[Json]) -> Json:
    # It listens on loopback, where the kubelet's own HTTP probes cannot reach.
    check = {
        "exec": {"command": ["curl", "-fsS", f"http://127.0.0.1:{SIDECAR_PORT}{launch.health}"]},
        "periodSeconds": 10,
        "timeoutSeconds": 10,
    }
    # It stops once the gateway has drained, which closes the gateway's port. curl's code 7 says so.
    gateway = f"http://127.0.0.1:{arguments.PORT}/livez"
    outlive_gateway = f"until curl -s -o /dev/null -m 5 --noproxy '*' {gateway}; [ $? = 7 ]; do sleep 1; done"
    env = variables.as_env({**launch.env, "HOME": "/tmp", "HF_HOME": "/tmp/hub", "USER": "stoker"})
    image, *args = launch.command
    return {
        **_container(target.plan.backend_name, image, args, env, target),
        # An engine's own image runs as root. The group lets it read the prepared copy.
        "securityContext": {**RESTRICTED, "runAsNonRoot": False, "runAsUser": 0},
        "volumeMounts": [
            {**mount, "readOnly": True} if mount["name"] == "cache" else mount for mount in mounts
        ],
        "resources": resources.engine_resources(target),
        "startupProbe": {**check, "failureThreshold": math.ceil(startup_seconds(target) / 10)},
        "livenessProbe": {**check, "failureThreshold": 6, **KILL_A_HUNG_ONE},
        "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", outlive_gateway]}}},
    }
