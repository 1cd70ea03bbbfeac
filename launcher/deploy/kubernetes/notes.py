"""What the operator must know about the manifests. It is shown, and written above them."""

from collections.abc import Iterator

from launcher.deploy.kubernetes import model_places, resources, storage, variables
from launcher.deploy.kubernetes.instructions import held_in_this_shell
from launcher.deploy.kubernetes.network import admitted_clients
from launcher.deploy.kubernetes.placement import labels_of
from launcher.deploy.kubernetes.rollout import load_seconds, surges
from launcher.deploy.kubernetes.target import Target
from launcher.planning.first_answer import duration
from launcher.planning.plan import Plan
from launcher.stores.table import DEFAULT_STORE
from launcher.units import size


def warnings_for(target: Target) -> Iterator[str]:
    options = target.options
    for plan in target.plans:
        yield from (_about(plan, warning, target) for warning in plan.warnings)
    if options.replicas == 1 and not surges(target):
        spare = "room for a second pod" if target.is_on_cpu else "spare cards for a second pod"
        yield (
            f"With one replica, each restart is an outage of about {duration(load_seconds(target))}: "
            f"the old pod stops first. Give --replicas 2, or --surge if the cluster has {spare}."
        )
    asked = resources.engine_memory(target.joint)
    schedulable = resources.schedulable_memory(target.joint.machine)
    if asked > schedulable:
        yield (
            f"The pod may use {size(asked)}, and reserves only the {size(schedulable)} that such a node "
            "can schedule. It may be evicted: take a larger node, or a smaller plan."
        )
    if options.cache_size and options.cache_size < storage.least_cache_bytes(target):
        yield f"--cache-size is less than the {size(storage.least_cache_bytes(target))} that a pod writes."
    if options.gateway and target.settings.no_auth:
        yield "With --no-auth, everybody who reaches the Gateway can use the model."


def tips_for(target: Target) -> Iterator[str]:
    for plan in target.plans:
        for tip in plan.advice:
            if not tip.endswith("meanwhile."):  # A pod installs nothing, and its image has the plan's engine.
                yield _about(plan, tip.replace("faster: serve install ", "faster: --backend "), target)
    per_node = (
        len(target.joint.machine.accelerators) // len(target.accelerators) if target.accelerators else 1
    )
    if per_node > target.most_replicas:
        yield f"A node has cards for {per_node} such pods: --replicas {per_node} would use them."


def _about(plan: Plan, text: str, target: Target) -> str:
    return f"{plan.name}: {text}" if len(target.plans) > 1 else text


def notes_for(target: Target) -> Iterator[str]:
    for topic in (_models, _downloads, _claims, _nodes, _traffic, _monitoring):
        yield from topic(target)


def _models(target: Target) -> Iterator[str]:
    options = target.options
    mount = model_places.claim_mount(target)
    for location, folder in model_places.folders_in_the_pod(target).items():
        if mount and folder.is_relative_to(mount):
            inside = str(folder.relative_to(mount))
            place = "at its root" if inside == "." else f"in {inside}"
            yield f"The claim {options.model_claim} must hold the files of {location} {place}."
        elif options.model_path:
            yield f"The image must hold the files of {location} in {folder}."
        else:
            yield f"The pod must find the model at {folder}: put it in the image, or use --model-claim."
    if options.model_claim and not mount:
        yield f"The claim {options.model_claim} is not used. If it holds a copy, say where with --model-path."
    for plan in target.plans:
        if plan.model.presets.place and not model_places.is_downloaded(plan.model.origin, target):
            yield f"The pod reads only the GGUF file of {plan.name}, and not {plan.model.presets.place}."


def _downloads(target: Target) -> Iterator[str]:
    options = target.options
    for variable, value in variables.store_variables(target).items():
        if variables.LOOPBACK.search(value):
            yield f"{variable} names this machine's loopback address, which a pod cannot reach."
    for variable, value in variables.shell_proxies(target).items():
        if variables.LOOPBACK.search(value):
            yield f"{variable} is left out: a pod cannot reach this machine's loopback address."
    if not options.service_account and not options.env_from:
        held = held_in_this_shell(target)
        for store in model_places.stores(target):
            keys = [token.key for token in store.tokens]
            if store is not DEFAULT_STORE and held.keys().isdisjoint(keys):
                yield f"For a private model in {store.title}, the Secret needs some of: {', '.join(keys)}."
    downloaded = model_places.download_bytes(target)
    if downloaded and not target.has_cache_claim:
        yield f"Each new pod downloads {size(downloaded)} again. --keep-cache adds a claim that keeps it."


def _claims(target: Target) -> Iterator[str]:
    options = target.options
    claim = storage.cache_claim_name(target)
    if options.prints_cache_claim:
        mode = storage.access_mode(target)
        if mode == "ReadWriteMany":
            yield (
                f"The claim {claim} needs a --storage-class with ReadWriteMany and file locks. "
                "If all pods fit on one node, give --cache-access ReadWriteOnce."
            )
        elif target.most_pods > 1 or options.surge:
            yield f"The claim {claim} is ReadWriteOnce, so all pods must fit on one node."
    elif claim:
        shared = ", and be ReadWriteMany with file locks" if target.most_pods > 1 else ""
        yield f"The claim {claim} must hold {size(storage.least_cache_bytes(target))} or more{shared}."
    if target.most_pods > 1 and options.model_claim and options.model_claim != claim:
        yield f"The claim {options.model_claim} must be ReadOnlyMany."


def _nodes(target: Target) -> Iterator[str]:
    options, plan = target.options, target.plan
    device = plan.setup.device
    if resources.sidecar_of(plan):
        yield f"{plan.backend_name}'s image runs only as root, so the namespace needs the `baseline` level."
    if not target.is_on_cpu and not options.node_selector and not labels_of(device):
        yield f"No label is known for the {device.name}: keep the pod on such nodes with --node-selector."
    if device.kind == "cuda" and not options.runtime_class:
        yield "Where NVIDIA's runtime is not the nodes' default, as on k3s, give --runtime-class nvidia."
    if device.kind in ("rocm", "vulkan") and not options.device_group:
        yield "The pod needs the group that owns the GPU: give --device-group the node's id of `render`."
    if device.kind == "npu":
        yield "The nodes need Ascend Docker Runtime: mounting the driver here would break `restricted`."
    if target.is_on_cpu and surges(target) and not resources.has_memory_for_two(target):
        yield "A node holds one such pod, so a rollout needs a spare node, or --no-surge."
    if target.spans_nodes:
        yield "This needs the LeaderWorkerSet controller."


def _traffic(target: Target) -> Iterator[str]:
    options = target.options
    if options.router and not options.gateway:
        yield f"Send requests to the Service {target.router_name}. {target.service_name} bypasses the router."
    if target.spans_nodes and not options.network_policy:
        yield "The pods of one model trust the network: give --network-policy."
    if options.gateway and not options.hostname:
        yield "The HTTPRoute takes every host name of the Gateway. To share it, give --hostname."
    if options.network_policy:
        yield f"The NetworkPolicy admits {', '.join(['its own namespace', *admitted_clients(target)])}."
    if options.network_policy and options.gateway:
        yield "If the Gateway's proxies run elsewhere, name their namespace or addresses with --allow-from."


def _monitoring(target: Target) -> Iterator[str]:
    options = target.options
    if options.max_replicas:
        scraped = "" if options.monitoring else ", which must scrape the Service as --monitoring would"
        yield f"This needs KEDA, and the Prometheus at {options.prometheus}{scraped}."
        yield f"The autoscaler's windows allow a new pod {load_seconds(target)} s to load."
    if options.monitoring:
        yield "This needs the Prometheus operator. Its chart selects only objects with its `release` label."
    if (options.max_replicas or options.monitoring) and not options.namespace:
        yield f"The queries count a Service called {target.service_name} in any namespace: give --namespace."
