"""The ways to spread a model over the devices, best first, checked as the engines check them."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.backend import Job, Model, Overrides, Support
from launcher.errors import StokerError

PACKED_COLUMNS = 64  # the narrowest tile of the 4-bit kernels


@dataclass(frozen=True)
class Split:
    devices: int
    stages: int = 1
    copies: int = 1


def splits(job: Job, support: Support, overrides: Overrides) -> list[Split]:
    settings, present = job.settings, len(job.devices)
    most = 1 if job.device.partition else min(present, support.most_devices or present)
    if overrides.tensor_parallel or overrides.pipeline_parallel or overrides.data_parallel:
        return [_as_given(job, overrides, most)]
    counts = range(1, most + 1)
    if not support.splits_heads:
        ways = [Split(count) for count in counts if count <= job.model.shape.layers]
    else:
        ways = [Split(count) for count in counts if not objection(job.model, count)]
        if support.pipelines:  # Only where tensor parallelism cannot use as many devices, since it is faster.
            whole = [way.devices for way in ways]
            wanted = [n for n in counts if n > whole[-1] or (settings.devices and n not in whole)]
            stages = {n: n // max(width for width in whole if n % width == 0) for n in wanted}
            ways += [
                Split(n, stages[n]) for n in wanted if stages[n] * settings.nodes <= job.model.shape.layers
            ]
    if settings.devices is None:
        return ways if settings.nodes == 1 else ways[-1:]
    if exact := [way for way in ways if way.devices == present]:
        return exact
    if present > most or not support.splits_heads:
        message = f"{job.engine} can use only {ways[-1].devices} of these devices."
        raise StokerError("parallel-indivisible", message, "Give fewer --devices.")
    counted = " or ".join(str(way.devices) for way in ways)
    message = f"The model's {objection(job.model, present)}."
    raise StokerError("parallel-indivisible", message, f"Give --devices {counted} of them.")


def as_copies(job: Job, support: Support, overrides: Overrides) -> Split | None:
    """One copy on each of the --devices, if the engine can do that."""
    count, settings = len(job.devices), job.settings
    is_decided = overrides.tensor_parallel or overrides.pipeline_parallel or overrides.data_parallel
    if not support.runs_copies or not settings.devices or count == 1 or settings.nodes > 1 or is_decided:
        return None
    if job.device.partition or any(width % (count * unit) for _, width, unit in _of_experts(job.model)):
        return None  # The copies divide the experts' weights among them.
    return Split(count, copies=count)


def objection(model: Model, devices: int) -> str | None:
    """Why tensor parallelism over this many devices fails, if it does."""
    shape = model.shape
    if devices == 1:
        return None
    kv_heads = {cache.heads for cache in shape.caches}
    if not shape.splits_over(devices) or any(heads % devices and devices % heads for heads in kv_heads):
        return f"{shape.heads} heads ({shape.kv_heads} for keys) do not divide among {devices} devices"
    if heads := next((state.heads for state in shape.states if state.heads % devices), None):
        return f"{heads} recurrent heads do not divide among {devices} devices"
    for what, width, unit in (*_of_layers(model), *_of_experts(model)):
        if width % (devices * unit):
            groups = f" in whole quantisation groups of {unit}" if unit > 1 else ""
            return f"{what} of {width} values does not divide among {devices} devices{groups}"
    return None


def _as_given(job: Job, overrides: Overrides, most: int) -> Split:
    width, copies, nodes = overrides.tensor_parallel or 1, overrides.data_parallel or 1, job.settings.nodes
    stages = max(1, (overrides.pipeline_parallel or 1) // nodes)
    count = width * stages * copies
    if overrides.tensor_parallel is None and job.settings.devices and most % count == 0:
        width, count = most // count, most
    if count > most or (job.settings.devices and count != most):
        there = f"--devices names {most}" if job.settings.devices else f"{job.engine} can use {most} here"
        message = f"The arguments after `--` ask for {count} devices, and {there}."
        raise StokerError("parallel-indivisible", message, "Make them agree, or leave the split to the plan.")
    if why := objection(job.model, width):
        job.predict_failure("parallel-indivisible", f"The model's {why}.", "Leave the split to the plan.")
    return Split(count, stages, copies)


def _of_layers(model: Model) -> Iterator[tuple[str, int, int]]:
    """Each width that is cut up, and what a device's part must be a multiple of."""
    shape, unit = model.shape, _group_size(model)
    yield "attention output", shape.heads * shape.head_size, 1 if shape.has_latent_attention else unit
    if not shape.experts or model.text_config.get("first_k_dense_replace"):
        yield "feed-forward layer", shape.intermediate, unit if shape.intermediate % unit == 0 else 1


def _of_experts(model: Model) -> Iterator[tuple[str, int, int]]:
    shape, stored = model.shape, model.weights.quantization
    width, unit = shape.expert_intermediate or shape.intermediate, _group_size(model)
    if shape.experts:
        is_padded = width % unit or (stored and stored.method == "mxfp4")
        yield "expert layer", width, 1 if is_padded else unit


def _group_size(model: Model) -> int:
    """The values that share a scale, or else a kernel's tile: no device can hold part of one."""
    stored = model.weights.quantization
    if stored is None or stored.method in ("bitsandbytes", "mxfp4"):
        return 1
    return max(stored.group_size, PACKED_COLUMNS if stored.bits < 8 else 1)
