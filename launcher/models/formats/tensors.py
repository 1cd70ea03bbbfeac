"""A tensor as a file's header describes it, and the safetensors header."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.units import size

FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}


@dataclass(frozen=True)
class Tensor:
    """An entry in a checkpoint's header. `offset` is where its bytes begin in the file."""

    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    stored_bytes: int
    offset: int = 0

    @property
    def values(self) -> int:
        return math.prod(self.shape)


def list_tensors(file: Path) -> list[Tensor]:
    """The tensors of a safetensors file, from its header alone."""
    return read_safetensors(ModelFiles.from_folder(str(file.parent), file.parent), file.name)


def read_safetensors(source: ModelFiles, name: str) -> list[Tensor]:
    source.refuse_lfs_pointer(name)
    with source.open(name) as file:
        length = int.from_bytes(file.read(8), "little")
        if length > HEADER_LIMIT:
            raise source.damaged(f"{name} claims a header over the limit of {size(HEADER_LIMIT)}")
        try:
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            tensors = [_tensor(key, entry, 8 + length) for key, entry in header.items()]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise source.damaged(f"{name} has no valid safetensors header") from error
    expected = max((tensor.offset + tensor.stored_bytes for tensor in tensors), default=8 + length)
    if (actual := source.actual_size(name)) != expected:
        state = "truncated" if actual < expected else "too long"
        raise source.damaged(f"{name} is {state}: it has {actual:,} bytes, and its header says {expected:,}")
    return tensors


def _tensor(name: str, entry: Any, data_start: int) -> Tensor:
    start, end = map(int, entry["data_offsets"])
    shape = tuple(map(int, entry["shape"]))
    if not 0 <= start <= end or min(shape, default=0) < 0:
        raise ValueError(name)
    return Tensor(name, str(entry["dtype"]), shape, end - start, data_start + start)
