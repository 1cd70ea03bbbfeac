"""Reads single rows of a model's output layer, from safetensors or GGUF files."""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.models.formats.gguf_header import read_header
from launcher.models.formats.tensors import Tensor, list_tensors
from launcher.models.model_files import ModelFiles

OWN_HEAD = "score.weight"
# The first that a model has gives its scores. Without an output layer, the embedding serves as one.
NAMES = (OWN_HEAD, "lm_head.weight", "output.weight", "embed_tokens.weight", "token_embd.weight")
# Our conversions keep that head in the header: llama.cpp has no tensor for it.
OWN_HEAD_KEY = "stoker.score_weights"


def _bfloat16(block: bytes) -> Sequence[float]:
    return struct.unpack("<f", b"\0\0" + block)


def _q8_0(block: bytes) -> Sequence[float]:
    scale, *values = struct.unpack("<e32b", block)
    return [scale * value for value in values]


def _q4_k_or_q5_k(block: bytes) -> Iterator[float]:
    """Eight groups of 32 values, each with a scale and a minimum of 6 bits."""
    scale_unit, minimum_unit, packed = struct.unpack_from("<ee12s", block)
    fifth_bits = block[16:-128] or bytes(32)
    nibbles = block[-128:]
    for group in range(8):
        if group < 4:
            scale = packed[group] & 63
            minimum = packed[group + 4] & 63
        else:
            scale = packed[group + 4] & 15 | packed[group - 4] >> 6 << 4
            minimum = packed[group + 4] >> 4 | packed[group] >> 6 << 4
        for at in range(32):
            low = nibbles[group // 2 * 32 + at] >> group % 2 * 4 & 15
            high = fifth_bits[at] >> group & 1
            yield scale_unit * scale * (low | high << 4) - minimum_unit * minimum


def _q6_k(block: bytes) -> Iterator[float]:
    """Two halves of four groups of 32 values. Each 16 values have a scale."""
    *scales, unit = struct.unpack_from("<16be", block, 192)
    for place in range(256):
        half, group, at = place // 128, place // 32 % 4, place % 32
        low = block[half * 64 + group % 2 * 32 + at] >> group // 2 * 4 & 15
        high = block[128 + half * 32 + at] >> group * 2 & 3
        yield unit * scales[place // 16] * ((low | high << 4) - 32)


@dataclass(frozen=True)
class _Encoding:
    values: int  # in a block
    size: int  # of a block, in bytes
    decode: Callable[[bytes], Iterator[float] | Sequence[float]]


# By the names of safetensors and the numbers of GGUF. llama.cpp's usual files store an output layer so.
ENCODINGS = {
    **dict.fromkeys(("F32", "0"), _Encoding(1, 4, struct.Struct("<f").unpack)),
    **dict.fromkeys(("F16", "1"), _Encoding(1, 2, struct.Struct("<e").unpack)),
    **dict.fromkeys(("BF16", "30"), _Encoding(1, 2, _bfloat16)),
    "8": _Encoding(32, 34, _q8_0),
    "12": _Encoding(256, 144, _q4_k_or_q5_k),
    "13": _Encoding(256, 176, _q4_k_or_q5_k),
    "14": _Encoding(256, 210, _q6_k),
}


def find_output_layer(tensors: Sequence[Tensor]) -> Tensor | None:
    by_name = {tensor.name.removeprefix("model."): tensor for tensor in tensors}
    return next((by_name[name] for name in NAMES if name in by_name), None)


def read_row(files: Sequence[Path], row: int, width: int) -> list[float]:
    """One token's weights in the output layer. Raises ValueError if they cannot be read."""
    places: dict[Tensor, tuple[Path, int]] = {}
    for path in files:
        if path.suffix == ".safetensors":
            places |= {tensor: (path, tensor.offset) for tensor in list_tensors(path)}
            continue
        header = read_header(ModelFiles(str(path), path.name, path.parent, {}), path.name)
        if OWN_HEAD_KEY in header.metadata:
            return list(json.loads(header.metadata[OWN_HEAD_KEY])[row])
        places |= {tensor: (path, header.data_start + tensor.offset) for tensor in header.tensors}
    layer = find_output_layer(list(places))
    if layer is None or layer.dtype not in ENCODINGS or not 0 <= row < layer.values // width:
        raise ValueError(f"its output layer has no row {row} in a type that Stoker reads")
    encoding = ENCODINGS[layer.dtype]
    length = width // encoding.values * encoding.size
    path, start = places[layer]
    with open(path, "rb") as file:
        file.seek(start + row * length)
        data = file.read(length)
    blocks = (data[at : at + encoding.size] for at in range(0, length, encoding.size))
    return [value for block in blocks for value in encoding.decode(block)]
