"""The pod: an init container that prepares the model, the server, and for some engines a second container."""

import math
from collections.abc import Iterable, Mapping

from launcher.backend import Launch
from launcher.credentials import has_login
from launcher.deploy.kubernetes import pod_arguments as arguments
from launcher.deploy.kubernetes.placement import placement
from launcher.deploy.kubernetes.target import Json, Target
from launcher.files import digest
from launcher.planning.fit.shares import HOST, taken_by
from launcher.planning.plan import Plan
from launcher.stores.model_store import AccessToken
from launcher.units import GIB, MIB

USER = 10001
API_KEY = "api-key"  # its key in the Secret
ASCEND_DEVICE_GROUP = 1000  # HwHiAiUser, which owns /dev/davinci*
SIDECAR_PORT = 8080
LAUNCHER_MEMORY = 400 * MIB  # with the tokenizer of a large vocabulary
CONVERSION_MEMORY = 2 * GIB
MEMORY_MARGIN = 1.1
PROBE_PERIOD = 5
ENDPOINT_REMOVAL = 5  # seconds for the Service to stop sending requests before the drain begins
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def pod_template(target: Target) -> Json:
    plan = target.plan
    volumes = _volumes(target)
    mounts = [
        {"name": name, "mountPath": path, **({"readOnly": True} if name == "model" else {})}
        for name, (path, _) in volumes.items()
    ]
    ready_folder = f"/cache/models/{target.name}-{digest(arguments.prepare_arguments(target, None))}"
    sidecar = sidecar_of(plan, ready_folder)
    stop_seconds = max(each.preview().stop_seconds for each in target.plans)
    files = arguments.files(target)
    resource = device_resource(plan)
    spec: Json = {
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
            **({"supplementalGroups": [ASCEND_DEVICE_GROUP]} if plan.setup.device.kind == "npu" else {}),
        },
        **({"serviceAccountName": target.options.service_account} if target.options.service_account else {}),
        "automountServiceAccountToken": False,  # A cloud's workload identity mounts a token of its own.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(
            ENDPOINT_REMOVAL + target.settings.drain_timeout + stop_seconds + 5
        ),
        **placement(target),
        "tolerations": [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}] if resource else [],
        "initContainers": [_preparer(target, mounts, ready_folder if sidecar else None)],
        "containers": [
            _server(target, mounts, sidecar),
            *([_sidecar(target, sidecar, mounts)] if sidecar else []),
        ],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }
    metadata = {"labels": target.labels}
    if target.options.service_account:
        for store in target.stores:
            metadata["labels"] |= store.identity_labels
    if files:  # With the digest, a change of the files replaces the pods.
        metadata["annotations"] = {"stoker/files": digest(files)}
    return {
        "metadata": metadata,
        "spec": {key: value for key, value in spec.items() if value not in ({}, [])},
    }


def sidecar_of(plan: Plan, model: str = "") -> Launch | None:
    return plan.backend.sidecar(plan.job, plan.support, plan.setup, model, SIDECAR_PORT)


def device_resource(plan: Plan) -> str | None:
    device = plan.setup.device
    ascend = "huawei.com/Ascend310P" if device.ascend_family == "310p" else "huawei.com/Ascend910"
    # Battlemage has a new driver.
    intel = "gpu.intel.com/xe" if " B" in device.name else "gpu.intel.com/i915"
    return {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu", "npu": ascend, "vulkan": intel}.get(device.kind)


def startup_seconds(target: Target) -> int:
    """How long the startup probe waits: longer than our own deadlines, which name a bad start's cause."""
    starts = sum(plan.job.settings.start_timeout for plan in target.plans)
    return math.ceil(2 * starts + target.settings.lock_timeout)


def store_tokens(target: Target) -> list[AccessToken]:
    """The credentials that the pod takes from the Secret. An endpoint with a login is one."""
    tokens = [token for store in target.stores for token in store.tokens]
    with_login = [name for name, value in target.store_variables.items() if has_login(value)]
    return tokens + [AccessToken.held_by(name) for name in with_login]


def _store_secrets(target: Target) -> dict[str, str]:
    return {token.variables[0]: token.key for token in store_tokens(target)}


def _volumes(target: Target) -> dict[str, tuple[str, Json]]:
    def claim(name: str) -> Json:
        return {"persistentVolumeClaim": {"claimName": name}}

    shared_memory = {"medium": "Memory", "sizeLimit": _quantity(_shared_memory(target))}
    volumes = {
        "cache": (
            "/cache",
            claim(target.options.cache_claim) if target.options.cache_claim else {"emptyDir": {}},
        ),
        "tmp": ("/tmp", {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": shared_memory}),
    }
    if target.options.model_claim and target.claimed_folder:
        volumes["model"] = (target.claimed_folder, claim(target.options.model_claim))
    if arguments.files(target):
        volumes["files"] = (arguments.FOLDER, {"configMap": {"name": target.name}})
    return volumes


def _stoker_container(
    name: str, target: Target, args: list[str], mounts: list[Json], secrets: Mapping[str, str]
) -> Json:
    def reference(key: str) -> Json:
        return {"secretKeyRef": {"name": target.secret_name, "key": key, "optional": key != API_KEY}}

    plain = {variable: value for variable, value in target.store_variables.items() if not has_login(value)}
    env = [{"name": variable, "valueFrom": reference(key)} for variable, key in secrets.items()]
    env += [{"name": variable, "value": _literal([value])[0]} for variable, value in plain.items()]
    return {
        "name": name,
        "image": target.options.image,
        "args": _literal(args),
        "env": env,
        "securityContext": {**RESTRICTED, "readOnlyRootFilesystem": True},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }


def _preparer(target: Target, mounts: list[Json], out: str | None) -> Json:
    parts = [part for plan in target.plans for part in plan.parts]
    most = max(max(part.recipe.memory_bytes, _preparing_bytes(part)) for part in parts)
    memory = {"memory": _quantity(most)}
    stored = sum(part.model.weights.stored_bytes for part in parts)
    disk = stored * (2 if out else 1) + sum(part.recipe.disk_bytes for part in parts) + GIB
    scratch = {} if target.options.cache_claim else {"ephemeral-storage": _quantity(disk)}
    args = arguments.prepare_arguments(target, out)
    return {
        **_stoker_container("prepare", target, args, mounts, _store_secrets(target)),
        "resources": {"requests": {"cpu": "1", **memory, **scratch}, "limits": memory},
    }


def _preparing_bytes(plan: Plan) -> int:
    weights = plan.model.weights
    converts = plan.recipe.unpickle or plan.recipe.converter
    return CONVERSION_MEMORY + weights.unmappable_bytes + 8 * weights.largest_values if converts else GIB


def _server(target: Target, mounts: list[Json], sidecar: Launch | None) -> Json:
    def probe(path: str, failures: int) -> Json:
        return {
            "httpGet": {"path": path, "port": "http"},
            "periodSeconds": PROBE_PERIOD,
            "timeoutSeconds": 3,
            "failureThreshold": failures,
        }

    args = arguments.attach_arguments(target, SIDECAR_PORT) if sidecar else arguments.serve_arguments(target)
    secrets = {} if target.settings.no_auth else {"STOKER_API_KEY": API_KEY}
    if any(plan.needs_code for plan in target.plans):
        secrets |= _store_secrets(target)
    # With no other replica to turn to, one model's restart must not cut the others off.
    readiness = "/readyz?any" if len(target.plans) > 1 and target.most_replicas <= 1 else "/readyz"
    gateway_memory = {"memory": _quantity(LAUNCHER_MEMORY)}
    gateway_resources = {"requests": {"cpu": "500m", **gateway_memory}, "limits": gateway_memory}
    return {
        **_stoker_container("server", target, args, mounts, secrets),
        "ports": [{"name": "http", "containerPort": arguments.PORT}],
        "resources": gateway_resources if sidecar else _engine_resources(target),
        "startupProbe": probe("/readyz", math.ceil(startup_seconds(target) / PROBE_PERIOD)),
        "readinessProbe": probe(readiness, 1),
        # A dead engine is restarted by the launcher, which exits if that keeps failing.
        "livenessProbe": probe("/livez", 6),
        "lifecycle": {"preStop": {"sleep": {"seconds": ENDPOINT_REMOVAL}}},
    }


def _sidecar(target: Target, launch: Launch, mounts: list[Json]) -> Json:
    # It listens on loopback, where the kubelet's own HTTP probes cannot reach.
    check = {
        "exec": {"command": ["curl", "-fsS", f"http://127.0.0.1:{SIDECAR_PORT}{launch.health}"]},
        "periodSeconds": 10,
        "timeoutSeconds": 10,
    }
    drain_seconds = ENDPOINT_REMOVAL + math.ceil(target.settings.drain_timeout)
    variables = {**launch.env, "HOME": "/tmp", "HF_HOME": "/tmp/hub", "USER": "stoker"}
    return {
        "name": target.plan.backend_name,
        "image": launch.command[0],
        "args": _literal(launch.command[1:]),
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": _engine_resources(target),
        # An engine's own image runs as root. The group lets it read the prepared copy.
        "securityContext": {**RESTRICTED, "runAsNonRoot": False, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {**mount, "readOnly": True} if mount["name"] == "cache" else mount for mount in mounts
        ],
        "startupProbe": {**check, "failureThreshold": math.ceil(startup_seconds(target) / 10)},
        "livenessProbe": {**check, "failureThreshold": 6},
        # It outlives the gateway's drain, which may still send it requests.
        "lifecycle": {"preStop": {"sleep": {"seconds": drain_seconds}}},
    }


def _engine_resources(target: Target) -> Json:
    resource = device_resource(target.plan)
    cores = target.joint.machine.cores
    # Shared memory counts toward the limit.
    needed = sum(taken_by(plan)[HOST] for plan in target.plans) + (_shared_memory(target) if resource else 0)
    limits: Json = {"memory": _quantity(needed * MEMORY_MARGIN + LAUNCHER_MEMORY)}
    # On the CPU the limit sets the number of threads.
    limits |= {resource: len(target.accelerators)} if resource else {"cpu": str(cores)}
    busy = sum(2 * len(plan.setup.devices) for plan in target.plans)
    return {"requests": {"cpu": str(min(busy, cores)), **limits}, "limits": limits}


def _shared_memory(target: Target) -> int:
    return GIB * len(target.accelerators) or 64 * MIB


def _quantity(amount: float) -> str:
    return f"{math.ceil(amount / (64 * MIB)) * 64}Mi"


def _literal(words: Iterable[str]) -> list[str]:
    """Escape $ in arguments. Kubernetes replaces $(NAME) with a variable, which could be the key."""
    return [word.replace("$", "$$") for word in words]
