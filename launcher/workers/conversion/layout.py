"""What a loaded pickle holds. Needs no torch, so the plan and the conversion share this code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
# What trainers save beside a wrapped state dict. None of it is part of the model.
TRAINING_STATE = frozenset(
    {"epoch", "step", "global_step", "iteration", "iter_num", "loss", "best_val_loss", "callbacks", "loops"}
    | {"optimizer", "optimizer_states", "optimizer_state_dict", "scheduler", "lr_scheduler", "lr_schedulers"}
    | {"scheduler_state_dict", "scaler", "hyper_parameters", "hparams_name", "pytorch-lightning_version"}
)
NOT_UNDERSTOOD_FIX = "Load the model with its own code, and save it again with `save_pretrained`."


class NotUnderstood(Exception):
    pass


@dataclass(frozen=True)
class NestedScales:
    """Double quantisation: the scales are themselves 8-bit codes, with scales of their own."""

    offset: Any
    absmax: Any
    code: Any
    block_size: int


@dataclass(frozen=True)
class Legacy4Bit:
    """A weight as bitsandbytes 0.39 to 0.41.1 saved it: packed bytes, and a list of six or seven items."""

    packed: Any
    absmax: Any
    shape: tuple[int, ...]
    dtype: str
    block_size: int
    nested: NestedScales | None
    kind: str
    code: Any | None


@dataclass
class Contents:
    tensors: dict[str, Any] = field(default_factory=dict)
    quantized: dict[str, Legacy4Bit] = field(default_factory=dict)
    training_state: list[str] = field(default_factory=list)


def classify(loaded: Any, is_tensor: Callable[[Any], bool]) -> Contents:
    if not isinstance(loaded, Mapping):
        raise NotUnderstood(f"it holds a {type(loaded).__name__}, not a dictionary of tensors.")
    if wrapper := next((key for key in WRAPPERS if isinstance(loaded.get(key), Mapping)), None):
        beside = [key for key in loaded if key != wrapper]
        if unknown := [key for key in beside if key not in TRAINING_STATE]:
            raise NotUnderstood(f"{unknown[0]}, beside {wrapper}, is not understood.")
        contents = classify(loaded[wrapper], is_tensor)
        contents.training_state += beside
        return contents

    contents = Contents({str(key): value for key, value in loaded.items() if is_tensor(value)})
    for key, value in loaded.items():
        if is_tensor(value):
            continue
        name = str(key).removesuffix(".quant_state")
        packed = contents.tensors.pop(f"{name}.data" if f"{name}.data" in contents.tensors else name, None)
        if packed is None or not (weight := _legacy_4bit(packed, value, is_tensor)):
            raise NotUnderstood(f"{key} is a {type(value).__name__}: not a tensor, and not understood.")
        contents.quantized[name] = weight
    return contents


def needs_code(file: str, name: str) -> tuple[str, str]:
    """The message and fix for a pickle that cannot be loaded safely."""
    message = f"{file} needs code to load ({name}), and Stoker does not run a pickle's code."
    return message, "If you trust the file, load it yourself and save it again with `save_pretrained`."


def _legacy_4bit(packed: Any, state: Any, is_tensor: Callable[[Any], bool]) -> Legacy4Bit | None:
    match state:
        case [absmax, [*shape], dtype, int(block), second, "nf4" | "fp4" as kind, *code] if len(code) <= 1:
            nested = _nested_scales(second, is_tensor)
            if is_tensor(absmax) and block > 0 and (nested or second is None):
                book = code[0] if code and is_tensor(code[0]) else None
                dtype = str(dtype).removeprefix("torch.")
                return Legacy4Bit(packed, absmax, tuple(shape), dtype, block, nested, kind, book)
    return None


def _nested_scales(state: Any, is_tensor: Callable[[Any], bool]) -> NestedScales | None:
    match state:
        case [offset, [scales, table, int(block), *_]] if is_tensor(scales) and is_tensor(table):
            return NestedScales(offset, scales, table, block)
    return None
