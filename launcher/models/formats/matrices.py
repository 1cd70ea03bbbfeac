"""The kinds of linear layer in a checkpoint, from the names and shapes of its tensors."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from launcher.models.formats.schemes import scheme_finder
from launcher.models.formats.tensors import FLOAT_DTYPES, Tensor
from launcher.models.quantization import Matrix, Quantization, Scheme

WEIGHT = re.compile(r"(.+)(?:\.(?:weight|qweight|weight_packed)|(?<=_proj)(?:_blocks)?)")
EXPERT = re.compile(r"(?:\.experts|\.moe)\.(?:(\d+)\.)?(?!gate$|router)\w+$")
QKV = ("q_proj", "k_proj", "v_proj")
JOINED: dict[tuple[str, ...], Literal["columns", "whole"]] = {
    QKV: "columns",
    ("gate_proj", "up_proj"): "columns",
    ("w1", "w3"): "columns",
    ("in_proj_qkv", "in_proj_z"): "columns",
    ("in_proj_b", "in_proj_a"): "columns",
    ("q_a_proj", "kv_a_proj_with_mqa"): "whole",
}
COLUMNS = """
    q_proj qkv_proj query_key_value c_attn W_pack wqkv qkv q_b_proj kv_b_proj in_proj in_proj_qkvz in_proj_ba
    gate_up_proj up_proj dense_h_to_4h c_fc fc1 linear_fc1 input_linear
""".split()
ROWS = "o_proj out_proj wo proj dense down_proj w2 dense_4h_to_h c_proj fc2 linear_fc2 output_linear".split()
SPLITS: dict[str, Literal["columns", "rows", "whole"]] = {
    **dict.fromkeys(COLUMNS, "columns"),
    **dict.fromkeys(ROWS, "rows"),
    "kv_a_proj_with_mqa": "whole",
}
SHARED_EXPERTS = re.compile(r"shared_(experts?|mlp)$")


def list_matrices(tensors: Iterable[Tensor], stored: Quantization | None) -> tuple[Matrix, ...]:
    """Each distinct one, once. Layers with names that are not known here are left out."""
    found: list[Matrix] = []
    by_parent: dict[str, dict[str, Matrix]] = {}
    for path, tensor, scheme in _weights(tensors, stored):
        parent, _, name = path.rpartition(".")
        if EXPERT.search(path):
            found.append(Matrix("experts", "experts", scheme=scheme))
        elif len(tensor.shape) == 2 and min(tensor.shape) > 1:  # bitsandbytes stores a flat list.
            outputs, inputs = _unpacked_shape(tensor, scheme)
            label = f"shared expert's {name}" if SHARED_EXPERTS.search(parent) else name
            by_parent.setdefault(parent, {})[name] = Matrix(label, "whole", inputs, (outputs,), scheme)
    for siblings in by_parent.values():
        found += _joined(siblings)
    return tuple(dict.fromkeys(found))


def _weights(
    tensors: Iterable[Tensor], stored: Quantization | None
) -> Iterator[tuple[str, Tensor, Scheme | None]]:
    """Each layer's name, weight and scheme. The first expert stands for all."""
    scheme_of = scheme_finder(stored) if stored else None
    for tensor in tensors:
        expert = EXPERT.search(tensor.name.rpartition(".")[0])
        if expert and expert[1] not in (None, "0"):
            continue
        if weight := WEIGHT.fullmatch(tensor.name):
            scheme = scheme_of(weight[1]) if scheme_of and tensor.dtype not in FLOAT_DTYPES else None
            yield weight[1], tensor, scheme


def _unpacked_shape(tensor: Tensor, scheme: Scheme | None) -> tuple[int, int]:
    """The numbers of outputs and inputs."""
    rows, columns = tensor.shape
    if scheme is None:
        return rows, columns
    if tensor.name.endswith(".qweight"):
        packs_outputs = scheme.method == "awq" or "format=auto_awq" in scheme.traits
        return (columns * 32 // scheme.bits, rows) if packs_outputs else (columns, rows * 32 // scheme.bits)
    container_bits = {"I32": 32, "U8": 8}.get(tensor.dtype, scheme.bits)
    return rows, columns * container_bits // scheme.bits


def _joined(siblings: dict[str, Matrix]) -> Iterator[Matrix]:
    for names, split in JOINED.items():
        if all(name in siblings for name in names):
            parts = [siblings.pop(name) for name in names]
            outputs = tuple(part.outputs[0] for part in parts)
            yield replace(parts[0], split=split, outputs=outputs, is_qkv=names == QKV)
    for name, matrix in siblings.items():
        if name in SPLITS:
            yield replace(matrix, split=SPLITS[name])
