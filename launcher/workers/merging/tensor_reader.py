"""Reads single tensors from safetensors files. Mapping the files would make whole shards count as memory."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..conversion import four_bit
from ..conversion.layout import Legacy4Bit, NestedScales

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
LARGEST_INT8 = 127


class TensorReader:
    """Looks up tensors by name, and dequantises those of bitsandbytes."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._entries: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for path in files:
            with open(path, "rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
            self._entries |= {name: (path, 8 + length, entry) for name, entry in header.items()}

    def __getitem__(self, name: str) -> Any:
        for kind in ("nf4", "fp4"):
            state = f"{name}.quant_state.bitsandbytes__{kind}"
            if state in self._entries:
                return self._from_4_bits(name, json.loads(bytes(self._read(state).tolist())))
        scales = f"{name.removesuffix('.weight')}.SCB"
        if scales in self._entries and name.endswith(".weight"):
            return self._read(name) * (self._read(scales).float() / LARGEST_INT8).unsqueeze(1)
        return self._read(name)

    def is_packed(self, name: str) -> bool:
        return f"{name}.absmax" in self._entries or f"{name.removesuffix('.weight')}.SCB" in self._entries

    def _read(self, name: str) -> Any:
        path, data_start, entry = self._entries[name]
        start, end = entry["data_offsets"]
        tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]])
        with open(path, "rb") as file:
            file.seek(data_start + start)
            if end > start and file.readinto(tensor.view(-1).view(torch.uint8).numpy()) != end - start:
                raise EOFError(f"{path} ends inside {name}")
        return tensor

    def _from_4_bits(self, name: str, state: dict[str, Any]) -> Any:
        nested = None
        if "nested_offset" in state:
            absmax = self._read(f"{name}.nested_absmax")
            code = self._read(f"{name}.nested_quant_map")
            nested = NestedScales(state["nested_offset"], absmax, code, state["nested_blocksize"])
        weight = Legacy4Bit(
            packed=self._read(name).view(torch.uint8),
            absmax=self._read(f"{name}.absmax"),
            shape=tuple(state["shape"]),
            dtype=state["dtype"],
            block_size=state["blocksize"],
            nested=nested,
            kind=state["quant_type"],
            code=self._read(f"{name}.quant_map"),
        )
        return four_bit.dequantize(name, weight)[name]
