"""Divides a model's weights evenly among devices.

transformers' "balanced" lets a device take more than the whole embedding beyond its share: 3 GiB for Gemma.
"""

from collections.abc import Iterator
from typing import Any


def even_device_map(model: Any, devices: int) -> dict[str, int]:
    """The device of each part, in the model's own order. A tied weight stays with its first use."""
    total = sum(weight.numel() for weight in model.parameters())
    placed: dict[int, int] = {}  # by the id of each weight
    device_map = {}
    before = 0
    for name, weights in _parts(model, "", set(model._no_split_modules or ())):
        size = sum(weight.numel() for weight in weights if id(weight) not in placed)
        by_its_middle = min(devices - 1, devices * (before + size // 2) // total)
        device_map[name] = next((placed[id(w)] for w in weights if id(w) in placed), by_its_middle)
        placed |= dict.fromkeys(map(id, weights), device_map[name])
        before += size
    return device_map


def _parts(module: Any, prefix: str, unsplit: set[str]) -> Iterator[tuple[str, list[Any]]]:
    """The name and the weights of each part that must be on one device."""
    for name, weight in module.named_parameters(recurse=False):
        yield prefix + name, [weight]
    for name, _ in module.named_buffers(recurse=False):
        yield prefix + name, []
    for name, child in module.named_children():
        has_layers = any(type(inner).__name__ in unsplit for inner in child.modules())
        if has_layers and type(child).__name__ not in unsplit:
            yield from _parts(child, f"{prefix}{name}.", unsplit)
        else:
            yield prefix + name, list(child.parameters())
