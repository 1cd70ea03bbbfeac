"""A GGUF file's header. The gguf package maps the whole file and needs NumPy; this reads from any stream."""

import math
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

from launcher.models.formats.tensors import Tensor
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


class _HeaderReader:
    def __init__(self, file: BinaryIO, keeps_strings: bool) -> None:
        self._file = file
        self._data = bytearray()
        self.position = 0
        self._keeps_strings = keeps_strings

    def advance(self, amount: int) -> int:
        start = self.position
        self.position = self.position + amount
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

    def tensor(self) -> Tensor:
        """The next tensor's entry. Its offset counts from the end of the header."""
        name = self.string()
        shape = tuple(self.scalar("Q") for _ in range(self.scalar("I")))
        kind = self.scalar("I")
        block_values, block_bytes = BLOCKS.get(kind, (8, 1))
        return Tensor(
            name, str(kind), shape, math.prod(shape) // block_values * block_bytes, self.scalar("Q")
        )

    def value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self.string() if kind == STRING else self.scalar(SCALARS[kind])
        kind = self.scalar("I")
        length = self.scalar("Q")
        if length <= LONGEST_ARRAY_KEPT or (kind == STRING and self._keeps_strings):
            return [self.value(kind) for _ in range(length)]
        if kind != STRING:
            self.advance(length * struct.calcsize(SCALARS[kind]))
            return length
        read_length = struct.Struct("<Q").unpack_from
        for _ in range(length):
            self.advance(read_length(self._data, self.advance(8))[0])
        return length


def read_header(source: ModelFiles, *parts: str, with_vocabulary: bool = False) -> Header:
    """Read the header of one file, or of all the parts of a split model together."""
    parsed = [_read_part(source, name, with_vocabulary) for name in parts]
    tensors = [tensor for _, listed in parsed for tensor in listed]
    return Header(
        metadata=parsed[0][0],
        parameters=sum(tensor.values for tensor in tensors),
        expert_values=sum(tensor.values for tensor in tensors if "_exps." in tensor.name),
        embedding_bytes=sum(tensor.stored_bytes for tensor in tensors if tensor.name == "token_embd.weight"),
        has_output_layer=any(tensor.name == "output.weight" for tensor in tensors),
        prediction_layers=sum(tensor.name.endswith(".nextn.eh_proj.weight") for tensor in tensors),
        has_classifier=any(tensor.name.startswith("cls.") for tensor in tensors),
    )


def _read_part(source: ModelFiles, name: str, with_vocabulary: bool) -> tuple[dict[str, Any], list[Tensor]]:
    source.refuse_lfs_pointer(name)
    try:
        with source.open(name) as file:
            reader = _HeaderReader(file, with_vocabulary)
            if reader.scalar("4s") != b"GGUF" or reader.scalar("I") not in (2, 3):
                raise ValueError("it does not start with GGUF, version 2 or 3")
            tensor_count = reader.scalar("Q")
            key_count = reader.scalar("Q")
            metadata = {reader.string(): reader.value(reader.scalar("I")) for _ in range(key_count)}
            tensors = [reader.tensor() for _ in range(tensor_count)]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise source.damaged(f"{name} is not a valid GGUF file: {error}") from error
    least = reader.position + max((tensor.offset + tensor.stored_bytes for tensor in tensors), default=0)
    actual = source.actual_size(name)
    if actual < least:
        raise source.damaged(f"{name} is truncated: it has {actual:,} bytes, and its header says {least:,}")
    return metadata, tensors
