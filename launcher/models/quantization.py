"""How a checkpoint is quantised, in terms that belong to no engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.models.config_values import as_list

GROUP_KEYS = ("group_size", "q_group_size", "weight_block_size", "block_structure")
Scales = Literal["", "tensor", "channel", "group", "block"]


@dataclass(frozen=True)
class Scheme:
    """How one matrix is stored and multiplied: all that decides which kernel can do it."""

    method: str
    values: str = ""  # of the weights, such as int4 or fp8; empty if the method has only one kind
    bits: int = 8
    scales: Scales = ""  # what shares one scale
    group: int = 0  # the inputs in a group or a block
    traits: tuple[str, ...] = ()  # such as asymmetric, act-order or activations=fp8/token

    @property
    def name(self) -> str:
        """As in "gptq int4 group=128 act-order". Messages and the tables of kernels use it."""
        scales = f"{self.scales}={self.group}" if self.group else self.scales and f"per-{self.scales}"
        return " ".join(filter(None, (self.method, self.values, scales, *self.traits)))


@dataclass(frozen=True)
class Matrix:
    """A kind of linear layer. Those that engines join into one product, such as gate and up, count as one."""

    name: str  # as the checkpoint calls it
    # What tensor parallelism divides: the outputs, the inputs, nothing, or each expert's width.
    split: Literal["columns", "rows", "whole", "experts"]
    inputs: int = 0  # not for experts, whose sizes are in the config
    outputs: tuple[int, ...] = ()  # of each joined part
    scheme: Scheme | None = None  # None: it is not quantised
    is_qkv: bool = False  # the last two parts are keys and values, whose heads are copied if they are too few


@dataclass(frozen=True)
class Quantization:
    method: str  # awq, gptq, fp8, mxfp4, bitsandbytes, ..., or a GGUF type such as Q4_K_M
    bits: int
    legacy: bool = False  # bitsandbytes' old lists, inside a pickle
    options: Mapping[str, Any] = field(default_factory=dict)
    unreadable: str | None = None  # if no engine reads this format: what shows that it is quantised
    restated: str | None = None  # if engines would not find `options` in config.json: where they came from

    @property
    def label(self) -> str:
        return f"{self.bits}bit" if self.method == "bitsandbytes" else self.method

    @property
    def schemes(self) -> list[Mapping[str, Any]]:
        return weight_schemes(self.options)

    @property
    def group_size(self) -> int:
        """The quantisation group size: how many values share a scale. 1 if each row has its own."""
        stated = [scheme.get(key) for scheme in (self.options, *self.schemes) for key in GROUP_KEYS]
        sizes = [size for value in stated for size in as_list(value)]
        return max([1, *(size for size in sizes if type(size) is int)])


def weight_schemes(options: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The weight scheme of each compressed-tensors group; empty for one that only names a preset."""
    groups = options.get("config_groups")
    tables = groups.values() if isinstance(groups, dict) else ()
    schemes = (table.get("weights") if isinstance(table, dict) else None for table in tables)
    return [scheme if isinstance(scheme, dict) else {} for scheme in schemes]
