"""A GGUF file's header. The gguf package maps the whole file and needs NumPy; this reads from any stream."""

import math
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

from launcher.models.config_values import as_list
from launcher.models.formats.tensors import Tensor
from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.units import MIB, size

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
VOCABULARY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
LONGEST_ARRAY_KEPT = 1024  # of longer ones, such as the vocabulary, only the length is kept
# By tensor type: the values in a block, and its bytes. Enough of them to tell a truncated file.
BLOCKS = {0: (1, 4), 1: (1, 2), 30: (1, 2), 2: (32, 18), 6: (32, 22), 8: (32, 34)}
BLOCKS |= {12: (256, 144), 13: (256, 176), 14: (256, 210)}  # the K-quants


@dataclass(frozen=True)
class Header:
    """Its methods read the keys under the architecture's name. A senseless count raises ValueError."""

    metadata: dict[str, Any]
    tensors: list[Tensor]

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.values for tensor in self.tensors)

    @property
    def kind(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def get(self, name: str) -> Any:
        return self.metadata.get(f"{self.kind}.{name}")

    def number(self, name: str, default: int = 0) -> int:
        """Read a count. Of a list with one value for each layer, the largest."""
        return max((self._checked(name, value) for value in as_list(self.get(name))), default=default)

    def at(self, name: str, layer: int, default: int = 0) -> int:
        listed = self.get(name)
        if not isinstance(listed, list):
            return self.number(name, default)
        if layer >= len(listed):
            raise ValueError(f"{self.kind}.{name} has {len(listed)} values, which is not one for each layer")
        return self._checked(name, listed[layer])

    def _checked(self, name: str, value: object) -> int:
        if not isinstance(value, int) or not 0 <= value < 2**32:
            raise ValueError(f"{self.kind}.{name} has {value!r:.40}, where a count belongs")
        return int(value)


class _HeaderReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._data = bytearray()
        self.position = 0

    def advance(self, amount: int) -> int:
        start = self.position
        self.position += amount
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
        stored_bytes = math.prod(shape) // block_values * block_bytes
        return Tensor(name, str(kind), shape, stored_bytes, self.scalar("Q"))

    def value(self, kind: int, is_needed: bool = False) -> Any:
        """The next value. Of a long array that is not needed, only the length."""
        if kind != ARRAY:
            return self.string() if kind == STRING else self.scalar(SCALARS[kind])
        kind = self.scalar("I")
        length = self.scalar("Q")
        if is_needed and kind in SCALARS:
            start = self.advance(length * struct.calcsize(SCALARS[kind]))
            return list(struct.unpack_from(f"<{length}{SCALARS[kind]}", self._data, start))
        if length <= LONGEST_ARRAY_KEPT or is_needed:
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
    return Header(parsed[0].metadata, [tensor for part in parsed for tensor in part.tensors])


def _read_part(source: ModelFiles, name: str, with_vocabulary: bool) -> Header:
    source.refuse_lfs_pointer(name)
    try:
        with source.open(name) as file:
            reader = _HeaderReader(file)
            if reader.scalar("4s") != b"GGUF" or reader.scalar("I") not in (2, 3):
                raise ValueError("it does not start with GGUF, version 2 or 3")
            tensor_count = reader.scalar("Q")
            key_count = reader.scalar("Q")
            metadata = {}
            for _ in range(key_count):
                key = reader.string()
                metadata[key] = reader.value(reader.scalar("I"), with_vocabulary and key in VOCABULARY_KEYS)
            tensors = [reader.tensor() for _ in range(tensor_count)]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise source.damaged(f"{name} is not a valid GGUF file: {error}") from error
    least = reader.position + max((tensor.offset + tensor.stored_bytes for tensor in tensors), default=0)
    actual = source.actual_size(name)
    if actual < least:
        raise source.damaged(f"{name} is truncated: it has {actual:,} bytes, and its header says {least:,}")
    return Header(metadata, tensors)
