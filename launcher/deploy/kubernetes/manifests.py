"""All the Kubernetes objects of one deployment, and the workload among them."""

from launcher.deploy.kubernetes import name_guard, network, rollout
from launcher.deploy.kubernetes import pod_arguments as arguments
from launcher.deploy.kubernetes.autoscaler import scaled_object
from launcher.deploy.kubernetes.monitoring import alert_rules, service_monitor
from launcher.deploy.kubernetes.patches import apply_patch_file
from launcher.deploy.kubernetes.placement import disruption_budget
from launcher.deploy.kubernetes.pod import pod_template
from launcher.deploy.kubernetes.router import router_objects
from launcher.deploy.kubernetes.storage import cache_claim
from launcher.deploy.kubernetes.target import Json, Target


def manifests(target: Target) -> list[Json]:
    options = target.options
    files = arguments.files(target)
    workload = _leader_worker_set(target) if target.spans_nodes else _deployment(target)
    objects = [target.resource("v1", "ConfigMap", {"data": files})] if files else []
    objects += [workload, network.service(target)]
    if target.most_replicas > 1:
        objects.append(disruption_budget(target, target.name, target.labels))
    if options.max_replicas:
        objects.append(scaled_object(target, workload))
    if options.monitoring:
        objects += [service_monitor(target), alert_rules(target)]
    if options.prints_cache_claim:
        objects.append(cache_claim(target))
    if options.router:
        objects += router_objects(target)
    if options.gateway:
        objects.append(network.http_route(target))
    if options.network_policy:
        objects += network.network_policies(target)
    if name_guard.is_guarded(target):
        objects.append(name_guard.guard(target))
    for path in options.patch:
        objects = apply_patch_file(path, objects, workload["kind"])
    return objects


def _replicas(target: Target) -> Json:
    """The `replicas` field. It is left out with an autoscaler, whose work each apply would undo."""
    return {} if target.options.max_replicas else {"replicas": target.options.replicas}


def _deployment(target: Target) -> Json:
    spec = {
        **_replicas(target),
        "progressDeadlineSeconds": rollout.progress_deadline(target),
        "strategy": rollout.strategy(target),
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
    strategy = {"type": "RollingUpdate", "rollingUpdateConfiguration": rollout.rolling_update(target)}
    spec = {**_replicas(target), "rolloutStrategy": strategy, "leaderWorkerTemplate": group}
    return target.resource("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"spec": spec})
