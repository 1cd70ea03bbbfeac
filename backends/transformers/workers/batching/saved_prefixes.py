"""Writes the idle sequences of the shared KV cache to files, and reads them back.

A file is one line of JSON with the tokens, and then the raw keys and values of each layer.
"""

import json
from typing import Any, BinaryIO

import torch

from ..saved_state import Held
from .prefixes import IdlePrefixes
from .scheduler import new_sequence_id
from .slot_cache import SlotCache


class SavedPrefixes:
    def __init__(self, idle: IdlePrefixes, cache: SlotCache, capacity: int) -> None:
        self._idle = idle
        self._cache = cache
        self._capacity = capacity

    def held(self) -> list[Held]:
        return [
            Held(sequence_id, len(tokens), sum(tensor.nbytes for tensor in self._cache.tensors(sequence_id)))
            for sequence_id, tokens in reversed(self._idle.tokens.items())
        ]

    def save(self, held_id: int, file: BinaryIO) -> None:
        tensors = self._cache.tensors(held_id)
        header = {"tokens": self._idle.tokens[held_id], "layout": _layout(tensors)}
        file.write(json.dumps(header).encode() + b"\n")
        for tensor in tensors:  # One at a time, so that the copy is small.
            file.write(_bytes_of(tensor.contiguous().cpu()))

    def clear(self) -> None:
        self._idle.shrink_to(0)

    def restore(self, file: BinaryIO) -> int | None:
        header = json.loads(file.readline())
        tokens = header["tokens"]
        if self._idle.size + len(tokens) > self._capacity:
            return None
        sequence_id = new_sequence_id()
        self._cache.allocate(sequence_id, len(tokens))
        try:
            tensors = self._cache.tensors(sequence_id)
            if _layout(tensors) != header["layout"]:
                raise ValueError("The file is of another cache.")
            for tensor in tensors:
                tensor.copy_(_read_like(tensor, file))
        except Exception:
            self._cache.cut(sequence_id, 0)
            raise
        self._idle.add_oldest(sequence_id, tokens)
        return sequence_id


def _layout(tensors: list[Any]) -> list[list[Any]]:
    return [[str(tensor.dtype), *tensor.shape] for tensor in tensors]


def _read_like(tensor: Any, file: Any) -> Any:
    read = torch.empty(tensor.shape, dtype=tensor.dtype)
    if file.readinto(_bytes_of(read)) != read.nbytes:
        raise EOFError
    return read


def _bytes_of(tensor: Any) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()
