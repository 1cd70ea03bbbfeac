"""The router: two pods of HAProxy, which keep each conversation on one replica. router.cfg has its rules."""

from importlib.resources import files

from launcher.deploy.kubernetes import network, variables
from launcher.deploy.kubernetes.placement import disruption_budget, placement, spread
from launcher.deploy.kubernetes.pod import RESTRICTED, readiness_path, shared_spec
from launcher.deploy.kubernetes.pod_arguments import PORT
from launcher.deploy.kubernetes.rollout import ENDPOINT_REMOVAL, grace_seconds
from launcher.deploy.kubernetes.target import Json, Target
from launcher.files import digest

FILES = ("router.sh", "router.cfg")
FOLDER = "/etc/stoker-router"
STATUS_PORT = network.ROUTER_STATUS_PORT
PEER_PORT = 10000
COPY_SECONDS = 5  # for a new router to copy the other's tables, before it takes requests
FEWEST_SLOTS = 64  # for replicas, whose number `kubectl scale` may raise
RESOURCES = {
    "requests": {"cpu": "50m", "memory": "128Mi"},
    "limits": {"memory": "2Gi"},  # A request holds up to 1 MiB until its reply begins.
}


def router_objects(target: Target) -> list[Json]:
    name = target.router_name
    texts = {file: files(__package__).joinpath(file).read_text() for file in FILES}
    objects = [
        target.resource("v1", "ConfigMap", {"data": texts}, name),
        _stateful_set(target, digest(texts)),
        _service(target, name, target.router_labels, "http", PORT),
        _replica_addresses(target),
        *(_peer_service(target, f"{name}-{number}") for number in range(2)),
        disruption_budget(target, name, target.router_labels),
    ]
    for each in objects:  # With the replicas' labels, the ServiceMonitor would scrape these Services too.
        each["metadata"]["labels"] = target.router_labels
    return objects


def _service(target: Target, name: str, pods: Json, port_name: str, port: int, **more: object) -> Json:
    ports = [{"name": port_name, "port": port, "targetPort": port_name}]
    return target.resource("v1", "Service", {"spec": {"selector": pods, "ports": ports, **more}}, name)


def _replica_addresses(target: Target) -> Json:
    """A name in DNS for all replicas. DNS is cached, so it has the starting ones too, and HAProxy probes."""
    pods = network.service(target)["spec"]["selector"]
    name = _replicas_name(target)
    return _service(target, name, pods, "http", PORT, clusterIP="None", publishNotReadyAddresses=True)


def _replicas_name(target: Target) -> str:
    return f"{target.router_name}-replicas"


def _peer_service(target: Target, pod: str) -> Json:
    """An address of one router that outlasts its pod. The other router looks it up only once."""
    only_this = target.router_labels | {"statefulset.kubernetes.io/pod-name": pod}
    return _service(target, pod, only_this, "peer", PEER_PORT, publishNotReadyAddresses=True)


def _stateful_set(target: Target, files_digest: str) -> Json:
    """A StatefulSet, since HAProxy's peers know each other by name."""
    pod = {
        **shared_spec(target),
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": grace_seconds(target),
        "topologySpreadConstraints": spread(target.router_labels),
        "containers": [_container(target)],
        "volumes": [{"name": "files", "configMap": {"name": target.router_name}}],
    }
    if tolerations := placement(target)["tolerations"]:  # The cluster may have no other nodes.
        pod["tolerations"] = tolerations
    metadata = {"labels": target.router_labels, "annotations": {"stoker/files": files_digest}}
    spec = {
        "replicas": 2,
        "serviceName": target.router_name,
        "podManagementPolicy": "Parallel",  # Updates still replace one pod at a time.
        "selector": {"matchLabels": target.router_labels},
        "template": {"metadata": metadata, "spec": pod},
    }
    return target.resource("apps/v1", "StatefulSet", {"spec": spec}, target.router_name)


def _container(target: Target) -> Json:
    def probe(path: str, **times: int) -> Json:
        return {"httpGet": {"path": path, "port": "status"}, "timeoutSeconds": 3, **times}

    settings = {
        "ADDRESS": "0.0.0.0",
        "PORT": str(PORT),
        "STATUS_PORT": str(STATUS_PORT),
        "PEER_PORT": str(PEER_PORT),
        "REPLICAS": _replicas_name(target),
        "SLOTS": str(max(FEWEST_SLOTS, 2 * target.most_replicas)),  # A rollout has old and new ones.
        "READY_PATH": readiness_path(target),
    }
    own_name = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    ports = {"http": PORT, "status": STATUS_PORT, "peer": PEER_PORT}
    return {
        "name": "router",
        "image": target.options.image,
        "command": ["sh", f"{FOLDER}/router.sh"],
        "env": [own_name, *variables.as_env(settings)],
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "resources": RESOURCES,
        "securityContext": {**RESTRICTED, "readOnlyRootFilesystem": True},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "files", "mountPath": FOLDER, "readOnly": True}],
        "readinessProbe": probe("/readyz", periodSeconds=2, initialDelaySeconds=COPY_SECONDS),
        "livenessProbe": probe("/livez", periodSeconds=10),
        "lifecycle": {"preStop": {"sleep": {"seconds": ENDPOINT_REMOVAL}}},
    }
