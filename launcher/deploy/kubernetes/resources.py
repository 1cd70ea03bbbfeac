"""The CPUs, memory and cards that a pod asks for, out of what a node of the profile's size can schedule."""

import math

from launcher.backend import Launch
from launcher.deploy.kubernetes.target import Json, Target
from launcher.hardware.machine import Machine
from launcher.planning.fit.shares import HOST, taken_by
from launcher.planning.plan import Plan
from launcher.planning.together import JointPlan
from launcher.units import GIB, MIB

SIDECAR_PORT = 8080
LAUNCHER_MEMORY = 400 * MIB  # with the tokenizer of a large vocabulary
LEAST_MEMORY = GIB
CONVERSION_MEMORY = 2 * GIB
MEMORY_MARGIN = 1.1
MEMORY_STEP = 64 * MIB
# What a node keeps for the kubelet and the system: a part of each further amount of its memory.
# These are GKE's figures, which are among the largest of the managed services.
RESERVED_MEMORY = ((4 * GIB, 0.25), (4 * GIB, 0.2), (8 * GIB, 0.1), (112 * GIB, 0.06), (math.inf, 0.02))
SYSTEM_PODS_MEMORY = GIB  # with the kernel's own, and the threshold of eviction
GATEWAY_CPUS = 0.5  # beside an engine in a container of its own
CPUS_PER_CARD = 2


def sidecar_of(plan: Plan, model: str = "") -> Launch | None:
    return plan.backend.sidecar(plan.job, plan.support, plan.setup, model, SIDECAR_PORT)


def device_resource(plan: Plan) -> str | None:
    device = plan.setup.device
    ascend = "huawei.com/Ascend310P" if device.ascend_family == "310p" else "huawei.com/Ascend910"
    # Battlemage has a new driver.
    intel = "gpu.intel.com/xe" if " B" in device.name else "gpu.intel.com/i915"
    return {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu", "npu": ascend, "vulkan": intel}.get(device.kind)


def schedulable_cpus(machine: Machine) -> float:
    """What the kubelet's reservation and the system's pods leave: all but one core, or 3% of a large node."""
    return machine.cores - min(machine.cores / 2, max(1, 0.03 * machine.cores))


def schedulable_memory(machine: Machine) -> int:
    reserved = 0.0
    rest: float = machine.memory_total
    for amount, part in RESERVED_MEMORY:
        reserved += part * min(rest, amount)
        rest -= min(rest, amount)
    return max(machine.memory_total - int(reserved) - SYSTEM_PODS_MEMORY, machine.memory_total // 2)


def shared_memory(joint: JointPlan) -> int:
    cards = {device.selector for plan in joint.plans for device in plan.setup.devices if device.kind != "cpu"}
    return GIB * len(cards) or 64 * MIB


def _besides_models(joint: JointPlan) -> int:
    """Shared memory counts toward the limit. Only an accelerator's engine uses much of it."""
    is_on_cpu = all(plan.setup.device.kind == "cpu" for plan in joint.plans)
    saved_conversations = joint.plans[0].job.settings.state_memory or 0
    return saved_conversations + (0 if is_on_cpu else shared_memory(joint))


def engine_memory(joint: JointPlan) -> int:
    """The memory limit of the container that runs the engines."""
    needed = sum(taken_by(plan)[HOST] for plan in joint.plans) + _besides_models(joint)
    limit = max(LEAST_MEMORY, needed * MEMORY_MARGIN + LAUNCHER_MEMORY)
    return MEMORY_STEP * math.ceil(limit / MEMORY_STEP)


def room_for_models(joint: JointPlan) -> int:
    """The most main memory that the plans may take, for `engine_memory` to be schedulable."""
    room = (schedulable_memory(joint.machine) - MEMORY_STEP - LAUNCHER_MEMORY) / MEMORY_MARGIN
    return int(room) - _besides_models(joint)


def has_memory_for_two(target: Target) -> bool:
    return 2 * engine_memory(target.joint) <= schedulable_memory(target.joint.machine)


def pod_cpus(target: Target) -> float:
    """The pod's request. It leaves room on the node for a rollout's new pod, or for the other cards' pods."""
    if target.options.cpus:
        return target.options.cpus
    machine = target.joint.machine
    cpus = schedulable_cpus(machine)
    if target.is_on_cpu:
        return cpus / 2 if has_memory_for_two(target) and target.options.surge is not False else cpus
    busy = CPUS_PER_CARD * sum(len(plan.setup.devices) for plan in target.plans)
    return min(busy, cpus * len(target.accelerators) / len(machine.accelerators))


def _gateway_cpus(target: Target) -> float:
    return min(GATEWAY_CPUS, pod_cpus(target) / 2) if sidecar_of(target.plan) else 0


def engine_resources(target: Target) -> Json:
    limits: Json = {"memory": quantity(engine_memory(target.joint))}
    if resource := device_resource(target.plan):
        limits[resource] = len(target.accelerators)
    else:  # The limit sets the number of threads.
        limits["cpu"] = str(math.ceil(target.options.cpus or target.joint.machine.cores))
    cpus = pod_cpus(target) - _gateway_cpus(target)
    memory = _memory_request(engine_memory(target.joint), target)
    return {"requests": limits | {"cpu": _cpu_quantity(cpus), "memory": memory}, "limits": limits}


def gateway_resources(target: Target) -> Json:
    """For the server, if the engine runs in a container of its own."""
    memory = {"memory": quantity(LAUNCHER_MEMORY)}
    return {"requests": {"cpu": _cpu_quantity(_gateway_cpus(target)), **memory}, "limits": memory}


def preparer_resources(target: Target, disk_bytes: int) -> Json:
    """A pod is scheduled by the larger of this and its other containers' requests."""
    memory = max(max(part.recipe.memory_bytes, _preparing_bytes(part)) for part in target.parts)
    requests = {
        "cpu": _cpu_quantity(min(1, pod_cpus(target))),
        "memory": _memory_request(memory, target),
        "ephemeral-storage": quantity(disk_bytes),
    }
    return {"requests": requests, "limits": {"memory": quantity(memory)}}


def _memory_request(limit: int, target: Target) -> str:
    most = schedulable_memory(target.joint.machine) // MEMORY_STEP * MEMORY_STEP
    return quantity(min(limit, most))


def _preparing_bytes(plan: Plan) -> int:
    weights = plan.model.weights
    converts = plan.recipe.unpickle or plan.recipe.converter
    return (
        CONVERSION_MEMORY + weights.unmappable_bytes + 8 * weights.largest_values
        if converts
        else LEAST_MEMORY
    )


def quantity(amount: int) -> str:
    mebibytes = math.ceil(amount / MEMORY_STEP) * MEMORY_STEP // MIB
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"


def _cpu_quantity(cpus: float) -> str:
    """As the API server writes it, so that a second apply changes nothing."""
    thousandths = math.floor(round(cpus * 1000, 3))
    return f"{thousandths}m" if thousandths % 1000 else str(thousandths // 1000)
