"""The Kubernetes objects around the pod: its workload, Service and ConfigMap."""

from launcher.deploy.kubernetes import pod_arguments as arguments
from launcher.deploy.kubernetes.autoscaler import scaled_object
from launcher.deploy.kubernetes.monitoring import alert_rules, service_monitor
from launcher.deploy.kubernetes.placement import disruption_budget
from launcher.deploy.kubernetes.pod import device_resource, pod_template, startup_seconds
from launcher.deploy.kubernetes.router import router_objects
from launcher.deploy.kubernetes.target import Json, Target

DOWNLOAD_ALLOWANCE = 4 * 3600


def manifests(target: Target) -> list[Json]:
    files = arguments.files(target)
    workload = _leader_worker_set(target) if target.spans_nodes else _deployment(target)
    return [
        *([target.resource("v1", "ConfigMap", {"data": files})] if files else []),
        workload,
        _service(target),
        *(router_objects(target) if target.options.router else []),
        *([disruption_budget(target)] if target.most_replicas > 1 else []),
        *([scaled_object(target, workload)] if target.options.max_replicas else []),
        *([service_monitor(target), alert_rules(target)] if target.options.monitoring else []),
    ]


def _rollout(target: Target) -> Json:
    """The rolling update. On accelerators there is no surge: an extra pod might never find a free one."""
    surge = 0 if device_resource(target.plan) else 1
    return {"maxSurge": surge, "maxUnavailable": 1 - surge}


def _replicas(target: Target) -> Json:
    """The `replicas` field. It is left out with an autoscaler, whose work each apply would undo."""
    return {} if target.options.max_replicas else {"replicas": target.options.replicas}


def _deployment(target: Target) -> Json:
    spec = {
        **_replicas(target),
        "progressDeadlineSeconds": startup_seconds(target) + DOWNLOAD_ALLOWANCE,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": _rollout(target)},
        "selector": {"matchLabels": target.labels},
        "template": pod_template(target),
    }
    return target.resource("apps/v1", "Deployment", {"spec": spec})


def _leader_worker_set(target: Target) -> Json:
    # Every node runs the same command, and takes its rank from the controller's variables.
    group = {
        "size": target.plan.setup.nodes,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "workerTemplate": pod_template(target),
    }
    rollout = {"type": "RollingUpdate", "rollingUpdateConfiguration": _rollout(target)}
    spec = {**_replicas(target), "rolloutStrategy": rollout, "leaderWorkerTemplate": group}
    return target.resource("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"spec": spec})


def _service(target: Target) -> Json:
    leader = {"leaderworkerset.sigs.k8s.io/worker-index": "0"} if target.spans_nodes else {}
    ports = [{"name": "http", "port": arguments.PORT, "targetPort": "http"}]
    spec = {"selector": target.labels | leader, "ports": ports}
    return target.resource("v1", "Service", {"spec": spec}, target.service_name)
