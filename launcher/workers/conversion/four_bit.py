"""Old bitsandbytes 4-bit weights, in today's layout or as plain tensors. Both are exact."""

import json
import math
from typing import Any

import torch

from .layout import Legacy4Bit, NotUnderstood

# The oldest lists carry no code book.
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip
FP4_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3)


def check(name: str, weight: Legacy4Bit) -> None:
    values = math.prod(weight.shape)
    sizes = (weight.packed.numel(), weight.absmax.numel())
    if weight.packed.dtype != torch.uint8 or sizes != (-(-values // 2), -(-values // weight.block_size)):
        raise NotUnderstood(f"{name}.quant_state does not match the packed weight beside it.")


def translate(name: str, weight: Legacy4Bit) -> dict[str, Any]:
    tensors = {name: weight.packed, f"{name}.absmax": weight.absmax, f"{name}.quant_map": _code_book(weight)}
    state = {
        "quant_type": weight.kind,
        "blocksize": weight.block_size,
        "dtype": weight.dtype,
        "shape": weight.shape,
    }
    if nested := weight.nested:
        tensors |= {f"{name}.nested_absmax": nested.absmax, f"{name}.nested_quant_map": nested.code}
        state |= {
            "nested_blocksize": nested.block_size,
            "nested_dtype": "float32",
            "nested_offset": float(nested.offset),
        }
    encoded = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    return {**tensors, f"{name}.quant_state.bitsandbytes__{weight.kind}": encoded}


def dequantize(name: str, weight: Legacy4Bit) -> dict[str, Any]:
    values = math.prod(weight.shape)
    scales = weight.absmax
    if nested := weight.nested:
        outer = nested.absmax.repeat_interleave(nested.block_size)[: scales.numel()]
        scales = nested.code[scales.long()] * outer + nested.offset
    packed = weight.packed.flatten()
    codes = torch.stack((packed >> 4, packed & 0xF), dim=1).flatten()[:values]
    plain = _code_book(weight).index_select(0, codes.int())
    plain *= scales.float().repeat_interleave(weight.block_size)[:values]
    return {name: plain.reshape(weight.shape).to(getattr(torch, weight.dtype))}


def _code_book(weight: Legacy4Bit) -> Any:
    if weight.code is not None:
        return weight.code.float()
    return torch.tensor(NF4) if weight.kind == "nf4" else torch.tensor(FP4_TWELFTHS) / 12
