"""A GGUF file's header. The gguf package maps the whole file and needs NumPy; this reads from any stream."""

import math
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.units import MIB, size

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
LONGEST_ARRAY_KEPT = 1024  # of longer ones, such as the vocabulary, only the length is kept
# By tensor type: the values in a block, and its bytes. Enough of them to tell a truncated file.
BLOCKS = {0: (1, 4), 1: (1, 2), 30: (1, 2), 2: (32, 18), 6: (32, 22), 8: (32, 34)}
BLOCKS |= {12: (256, 144), 13: (256, 176), 14: (256, 210)}  # the K-quants


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    parameters: int
    expert_values: int = 0
    embedding_bytes: int = 0
    has_output_layer: bool = False
    prediction_layers: int = 0
    has_classifier: bool = False


class _Reader:
    def __init__(self, file: BinaryIO, keeps_strings: bool) -> None:
        self._file, self._data, self.position = file, bytearray(), 0
        self._keeps_strings = keeps_strings

    def advance(self, amount: int) -> int:
        start, self.position = self.position, self.position + amount
        if self.position > len(self._data):
            if self.position > HEADER_LIMIT:
                raise ValueError(f"its header is over the limit of {size(HEADER_LIMIT)}")
            self._data += self._file.read(max(MIB // 2, self.position - len(self._data)))
            if self.position > len(self._data):
                raise ValueError("it ends inside its header")
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self.advance(struct.calcsize(code)))[0]

    def string(self) -> str:
        start = self.advance(self.scalar("Q"))
        return self._data[start : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self.string() if kind == STRING else self.scalar(SCALARS[kind])
        kind, length = self.scalar("I"), self.scalar("Q")
        if length <= LONGEST_ARRAY_KEPT or (kind == STRING and self._keeps_strings):
            return [self.value(kind) for _ in range(length)]
        if kind != STRING:
            self.advance(length * struct.calcsize(SCALARS[kind]))
            return length
        read_length = struct.Struct("<Q").unpack_from
        for _ in range(length):
            self.advance(read_length(self._data, self.advance(8))[0])
        return length


def read_header(source: ModelFiles, name: str, with_vocabulary: bool = False) -> Header:
    if source.is_on_disk(name):
        source.start_of(name)
    try:
        with source.open(name) as file:
            header, least_size = _parse(_Reader(file, with_vocabulary))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise source.damaged(f"{name} is not a valid GGUF file: {error}") from error
    if (actual := source.actual_size(name)) < least_size:
        raise source.damaged(
            f"{name} is truncated: it has {actual:,} bytes, and its header says {least_size:,}"
        )
    return header


def _parse(reader: _Reader) -> tuple[Header, int]:
    if reader.scalar("4s") != b"GGUF" or reader.scalar("I") not in (2, 3):
        raise ValueError("it does not start with GGUF, version 2 or 3")
    tensors, keys = reader.scalar("Q"), reader.scalar("Q")
    metadata = {reader.string(): reader.value(reader.scalar("I")) for _ in range(keys)}
    values, stored, end = dict[str, int](), dict[str, int](), 0
    for _ in range(tensors):
        name = reader.string()
        values[name] = math.prod([reader.scalar("Q") for _ in range(reader.scalar("I"))])
        block, block_bytes = BLOCKS.get(reader.scalar("I"), (8, 1))
        stored[name] = values[name] // block * block_bytes
        end = max(end, reader.scalar("Q") + stored[name])
    experts = sum(count for name, count in values.items() if "_exps." in name)
    embedding, has_output_layer = stored.get("token_embd.weight", 0), "output.weight" in stored
    heads = sum(name.endswith(".nextn.eh_proj.weight") for name in values)
    has_classifier = any(name.startswith("cls.") for name in values)
    header = Header(
        metadata, sum(values.values()), experts, embedding, has_output_layer, heads, has_classifier
    )
    return header, reader.position + end
