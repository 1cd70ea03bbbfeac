"""A GGUF file's header. The gguf package maps the whole file and needs NumPy; this reads from any stream."""

import json
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from launcher.errors import StokerError
from launcher.files import file_stamp
from launcher.models.config_values import as_list
from launcher.models.formats.tensors import Tensor
from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.units import KIB, MIB, size

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
VOCABULARY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
MARKER_TYPES = (3, 4)  # control tokens, and those that were added
LONGEST_ARRAY_KEPT = 1024  # of longer ones, such as the vocabulary, only the length is kept
USUAL_ALIGNMENT = 32
LONGEST_KEY = 2**16
SMALLEST_READ = 32 * KIB
LARGEST_READ = MIB // 2
# scripts/list_gguf_tables.py writes this file.
_TYPES = json.loads(Path(__file__).with_name("gguf_types.json").read_text())
# By the number of a tensor type: its name, the values in a block, and that block's bytes.
TENSOR_TYPES: dict[str, tuple[str, int, int]] = _TYPES["tensor types"]
UNKNOWN_TYPE = ("", 8, 1)  # No type takes less than one bit for a value.
FILE_TYPES: dict[str, str] = _TYPES["file types"]

# The bytes of the long lists of text that were read, by key and length. The files of one model share them.
ArraySizes = dict[tuple[str, int], int]


@dataclass(frozen=True)
class Header:
    """Its methods read the keys under the architecture's name. A senseless count raises ValueError."""

    metadata: dict[str, Any]
    tensors: list[Tensor]
    text_arrays: frozenset[str] = frozenset()  # the keys whose value is a list of texts
    data_start: int = 0  # where the tensors' offsets count from; of a split model, in its first part

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.values for tensor in self.tensors)

    @property
    def tensor_types(self) -> list[str]:
        """The numbers of the types that its tensors have."""
        return sorted({tensor.dtype for tensor in self.tensors}, key=int)

    @property
    def vocabulary(self) -> int:
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list):
            return len(tokens)
        if isinstance(tokens, int):  # a long list's length
            return max(0, tokens)
        return self.number("vocab_size")

    @cached_property
    def tokens(self) -> dict[int, str]:
        """The vocabulary by id, if the header was read `with_vocabulary`."""
        return dict(enumerate(as_list(self.metadata.get("tokenizer.ggml.tokens"))))

    @property
    def markers(self) -> dict[int, str]:
        """Those of `tokens` that are special or were added."""
        kinds = enumerate(as_list(self.metadata.get("tokenizer.ggml.token_type")))
        return {id: self.tokens[id] for id, kind in kinds if kind in MARKER_TYPES and id in self.tokens}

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
    def __init__(self, file: BinaryIO, array_sizes: ArraySizes, with_vocabulary: bool = False) -> None:
        self._file = file
        self._array_sizes = array_sizes
        self._with_vocabulary = with_vocabulary
        self._data = bytearray()  # what has been read since the last seek
        self._data_offset = 0
        self._used = 0  # of `_data`
        self.text_arrays: set[str] = set()
        if self.scalar("4s") != b"GGUF" or self.scalar("I") not in (2, 3):
            raise ValueError("it does not start with GGUF, version 2 or 3")
        self.tensor_count: int = self.scalar("Q")
        self._key_count: int = self.scalar("Q")

    @property
    def position(self) -> int:
        return self._data_offset + self._used

    def advance(self, amount: int) -> int:
        """Pass over some bytes, and return where they begin in `_data`."""
        start = self._used
        self._used += amount
        if self._used > len(self._data):
            self._require_within_limit()
            ahead = min(max(SMALLEST_READ, len(self._data)), LARGEST_READ)
            self._data += self._file.read(max(ahead, self._used - len(self._data)))
            if self._used > len(self._data):
                raise ValueError("it ends inside its header")
        return start

    def skip(self, amount: int) -> None:
        """Pass over some bytes without reading them."""
        self._used += amount
        if self._used > len(self._data):
            self._require_within_limit()
            self._data_offset = self._file.seek(self.position)
            self._data.clear()
            self._used = 0

    def _require_within_limit(self) -> None:
        if self.position > HEADER_LIMIT:
            raise ValueError(f"its header is over the limit of {size(HEADER_LIMIT)}")

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self.advance(struct.calcsize(code)))[0]

    def string(self, longest: int = HEADER_LIMIT) -> str:
        length = self.scalar("Q")
        if length > longest:
            raise ValueError(f"its header has a text of {size(length)}, over the limit of {size(longest)}")
        start = self.advance(length)
        return self._data[start : self._used].decode(errors="replace")

    def each_key(self) -> Iterator[str]:
        """Each key in turn. The caller reads its `value` before it asks for the next."""
        return (self.string(LONGEST_KEY) for _ in range(self._key_count))

    def tensor(self) -> Tensor:
        """The next tensor's entry. Its offset counts from the end of the header."""
        name = self.string(LONGEST_KEY)
        shape = tuple(self.scalar("Q") for _ in range(self.scalar("I")))
        kind = str(self.scalar("I"))
        _, block_values, block_bytes = TENSOR_TYPES.get(kind, UNKNOWN_TYPE)
        stored_bytes = math.prod(shape) // block_values * block_bytes
        return Tensor(name, kind, shape, stored_bytes, self.scalar("Q"))

    def value(self, key: str) -> Any:
        """The value of the key that was just read. Of a long array that is not needed, only the length."""
        return self._value(self.scalar("I"), key)

    def _value(self, kind: int, key: str) -> Any:
        if kind != ARRAY:
            return self.string() if kind == STRING else self.scalar(SCALARS[kind])
        kind = self.scalar("I")
        length = self.scalar("Q")
        is_kept = length <= LONGEST_ARRAY_KEPT or (self._with_vocabulary and key in VOCABULARY_KEYS)
        if kind == STRING:
            self.text_arrays.add(key)
        if is_kept and kind in SCALARS:
            start = self.advance(length * struct.calcsize(SCALARS[kind]))
            return list(struct.unpack_from(f"<{length}{SCALARS[kind]}", self._data, start))
        if is_kept and kind == STRING:
            return self._texts(length)
        if is_kept:
            return [self._value(kind, key) for _ in range(length)]
        if kind == STRING:
            self._skip_texts(key, length)
        else:
            self.skip(length * struct.calcsize(SCALARS[kind]))
        return length

    def _skip_texts(self, key: str, length: int) -> None:
        if known := self._array_sizes.get((key, length)):
            self.skip(known)
            return
        start = self.position
        self._ends_of_texts(length)
        self._array_sizes[key, length] = self.position - start

    def _texts(self, count: int) -> list[str]:
        starts = [self._used, *self._ends_of_texts(count)]
        data = self._data
        return [data[start + 8 : end].decode(errors="replace") for start, end in pairwise(starts)]

    def _ends_of_texts(self, count: int) -> list[int]:
        """Pass over texts, and return where each ends in `_data`. The loop is tight: there may be 500,000."""
        read_length = struct.Struct("<Q").unpack_from
        data = self._data
        end = self._used
        ends = []
        for _ in range(count):
            if end + 8 > len(data):
                self.advance(end + 8 - self._used)
            end += 8 + read_length(data, end)[0]
            ends.append(end)
        self.advance(end - self._used)
        return ends


def read_start(source: ModelFiles, name: str) -> tuple[Header, int]:
    """The keys that say what a file holds, and its number of tensors. They come before the vocabulary."""
    start = Header({}, [])
    with _open(source, name) as file:
        reader = _HeaderReader(file, {})
        for key in reader.each_key():
            if key.startswith("tokenizer.") and start.get("block_count") is not None:
                break
            start.metadata[key] = reader.value(key)
    return start, reader.tensor_count


def read_header(
    source: ModelFiles, *parts: str, with_vocabulary: bool = False, array_sizes: ArraySizes | None = None
) -> Header:
    """Read the header of one file, or of all the parts of a split model together.

    Lists whose size is in `array_sizes` are not read, and the sizes of the others are added to it.
    """
    path = source.folder / parts[0]
    own_sizes = _sizes_seen_in(file_stamp(path)) if path.is_file() else {}
    first = None
    if known := own_sizes or array_sizes:
        with suppress(StokerError):  # This file has other tokens after all, or the next read says what else.
            first = _read_part(source, parts[0], known, with_vocabulary)
    if first is None:
        found: ArraySizes = {}
        first = _read_part(source, parts[0], found, with_vocabulary)
        own_sizes.update(found)
    if array_sizes is not None:
        array_sizes.update(own_sizes)
    further = [tensor for name in parts[1:] for tensor in _read_part(source, name, {}, False).tensors]
    return replace(first, tensors=first.tensors + further)


@lru_cache(maxsize=256)
def _sizes_seen_in(stamp: object) -> ArraySizes:
    """The table of one version of a file, which its first read fills. A model is read again at each load."""
    return {}


@contextmanager
def _open(source: ModelFiles, name: str) -> Iterator[BinaryIO]:
    source.refuse_lfs_pointer(name)
    try:
        with source.open(name) as file:
            yield file
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise source.damaged(f"{name} is not a valid GGUF file: {error}") from error


def _read_part(source: ModelFiles, name: str, array_sizes: ArraySizes, with_vocabulary: bool) -> Header:
    with _open(source, name) as file:
        reader = _HeaderReader(file, array_sizes, with_vocabulary)
        metadata = {key: reader.value(key) for key in reader.each_key()}
        tensors = [reader.tensor() for _ in range(reader.tensor_count)]
    least = reader.position + max((tensor.offset + tensor.stored_bytes for tensor in tensors), default=0)
    actual = source.actual_size(name)
    if actual < least:
        raise source.damaged(f"{name} is truncated: it has {actual:,} bytes, and its header says {least:,}")
    alignment = metadata.get("general.alignment")
    if not isinstance(alignment, int) or alignment <= 0:
        alignment = USUAL_ALIGNMENT
    data_start = -(-reader.position // alignment) * alignment
    return Header(metadata, tensors, frozenset(reader.text_arrays), data_start)
