"""The ways to spread a model over devices, and the divisibility rules of tensor parallelism."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.models.model import Model

PACKED_COLUMNS = 64  # the narrowest tile of the 4-bit kernels


@dataclass(frozen=True)
class Layout:
    """One way to spread a model. Devices that are not stages or copies share each layer."""

    devices: int  # on each node
    stages: int = 1  # pipeline parallel, on each node
    copies: int = 1  # data parallel
    nodes: int = 1


def tensor_parallel_objection(model: Model, devices: int, whole_groups: bool = True) -> str | None:
    """Why tensor parallelism over this many devices fails. None if it works.

    Without `whole_groups`, quantisation is left to a caller that knows the engine's kernels.
    """
    shape = model.shape
    if devices == 1:
        return None
    kv_heads = {cache.heads for cache in shape.caches}
    if not shape.splits_over(devices) or any(heads % devices and devices % heads for heads in kv_heads):
        return f"{shape.heads} heads ({shape.kv_heads} for keys) do not divide among {devices} devices"
    for state in shape.states:
        if state.heads % devices:
            return f"{state.heads} recurrent heads do not divide among {devices} devices"
    for what, width, unit in (*_dense_widths(model), *_expert_widths(model)):
        if not whole_groups:
            unit = 1
        if width % (devices * unit):
            groups = f" in whole quantisation groups of {unit}" if unit > 1 else ""
            return f"{what} of {width} values does not divide among {devices} devices{groups}"
    return None


def divides_experts(model: Model, devices: int) -> bool:
    """Whether each expert's weights divide among this many devices. True for a model without experts."""
    return all(width % (devices * unit) == 0 for _, width, unit in _expert_widths(model))


def _dense_widths(model: Model) -> Iterator[tuple[str, int, int]]:
    """Each width that is divided, and what a device's part must be a multiple of."""
    shape = model.shape
    unit = _group_size(model)
    yield "attention output", shape.heads * shape.head_size, 1 if shape.has_latent_attention else unit
    if not shape.experts or model.text_config.get("first_k_dense_replace"):
        yield "feed-forward layer", shape.intermediate, unit if shape.intermediate % unit == 0 else 1


def _expert_widths(model: Model) -> Iterator[tuple[str, int, int]]:
    if model.shape.experts:
        width = model.shape.expert_intermediate or model.shape.intermediate
        unit = _group_size(model)
        is_padded = width % unit != 0
        yield "expert layer", width, 1 if is_padded else unit


def _group_size(model: Model) -> int:
    """The values that share a scale, or else a kernel's tile. No device can hold part of one."""
    stored = model.weights.quantization
    if stored is None or stored.method in ("bitsandbytes", "mxfp4"):
        return 1
    return max(stored.group_size, PACKED_COLUMNS if stored.bits < 8 else 1)
