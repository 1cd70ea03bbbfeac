"""One key-value cache for all requests, and the attention function that reads it.

A step packs the new tokens of every sequence into one row, with no padding. Each sequence has one run of
slots and reads only that, so its speed does not depend on the size of the cache. Short neighbours share one
call of the attention kernel, with a mask to keep them apart.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .extents import Extents, Move
from .scheduler import Chunk

# Arguments that change what attention computes, and that plain attention has no place for.
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask", "indices")
# Tokens times slots in a shared call. Beyond this, the masked work costs more than another call.
SHARED_CELLS_ON_A_CPU = 2**13
SHARED_CELLS = 2**16


class NotBatchable(Exception):
    pass


@dataclass(frozen=True)
class _Call:
    tokens: slice
    slots: slice
    mask: Any  # None if every token reads every slot


class SharedCache:
    def __init__(self, capacity: int) -> None:
        self.saw_window = False
        self._extents = Extents(capacity)
        self._layers: list[tuple[Any, Any]] = []
        self._cleared = 0  # Slots from here up have never been touched, and so take no main memory.

    def begin_step(self, chunks: list[Chunk]) -> None:
        """Give a slot to each token of the next forward pass."""
        moves = self._extents.grow({chunk.sequence_id: chunk.start + len(chunk.tokens) for chunk in chunks})
        if (end := self._extents.end) > self._cleared:
            for tensor in self._tensors():
                tensor[:, :, self._cleared : end] = 0  # A mask does not hide a NaN.
            self._cleared = end
        if moves:
            self._move(moves)
        extents = [(self._extents.slots[chunk.sequence_id], chunk.start) for chunk in chunks]
        self._runs = [(slots.start, slots[cached:]) for slots, cached in extents]
        self._layer = 0
        self._per_kind: dict[Any, tuple[Any, list[_Call]]] = {}

    def release(self, sequence_id: int, wipe: bool = False) -> None:
        self._extents.slots.pop(sequence_id, None)
        if wipe:  # All free slots, since a move leaves a copy behind.
            used = list(self._extents.slots.values())
            starts, stops = [0, *(run.stop for run in used)], [*(run.start for run in used), self._cleared]
            for tensor in self._tensors():
                for start, stop in zip(starts, stops, strict=True):
                    tensor[:, :, start:stop] = 0

    def discard(self) -> None:
        """Give the memory back. transformers keeps `attend`, and so this object, for good."""
        self._layers.clear()

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any
    ) -> tuple[Any, None]:
        """transformers calls this once for each layer, in order, with [1, heads, tokens, size] tensors."""
        if self._layer == len(self._layers):
            self._add_layer(key, value, options)
        keys, values = self._layers[self._layer]
        self._layer += 1
        _, heads, _, size = query.shape
        groups, window = heads // key.shape[1], options.get("sliding_window")
        kind = (query.device, query.dtype, groups, window)
        if kind not in self._per_kind:
            slots = torch.tensor([slot for _, new in self._runs for slot in new], device=query.device)
            self._per_kind[kind] = slots, list(self._calls(query, groups, window))
        slots, calls = self._per_kind[kind]
        keys.index_copy_(2, slots, key)
        values.index_copy_(2, slots, value)
        outputs = []
        for call in calls:
            # Query heads that share a key head become extra rows, so that the cache is read once.
            rows = query[:, :, call.tokens].reshape(1, key.shape[1], -1, size)
            output = scaled_dot_product_attention(
                rows,
                keys[:, :, call.slots],
                values[:, :, call.slots],
                call.mask,
                scale=options.get("scaling"),
            )
            outputs.append(output.reshape(1, heads, -1, value.shape[-1]).transpose(1, 2))
        return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).contiguous(), None

    def _tensors(self) -> Iterator[Any]:
        return (tensor for layer in self._layers for tensor in layer)

    def _add_layer(self, key: Any, value: Any, options: dict[str, Any]) -> None:
        if unsupported := [name for name in UNSUPPORTED if options.get(name) is not None]:
            raise NotBatchable(f"its attention takes {unsupported[0]}")
        self.saw_window |= bool(options.get("sliding_window"))
        keys, values = (
            new.new_empty(1, new.shape[1], self._extents.capacity, new.shape[3]) for new in (key, value)
        )
        keys[:, :, : self._cleared] = values[:, :, : self._cleared] = 0
        self._layers.append((keys, values))

    def _move(self, moves: list[Move]) -> None:
        # In this order no run is written over before it has moved.
        down = [(old, new) for old, new in moves if new.start < old.start]
        up = [(old, new) for old, new in reversed(moves) if new.start > old.start]
        for tensor in self._tensors():
            for old, new in (*down, *up):
                tensor[:, :, new.start : new.stop] = tensor[:, :, old.start : old.stop].clone()

    def _calls(self, query: Any, groups: int, window: int | None) -> Iterator[_Call]:
        most_cells = SHARED_CELLS_ON_A_CPU if query.device.type == "cpu" else SHARED_CELLS
        shared: list[list[range]] = []  # for each call, the slots that each of its tokens reads
        for start, new in self._runs:
            reads = [range(max(start, slot + 1 - window) if window else start, slot + 1) for slot in new]
            joined = [*shared[-1], *reads] if shared else []
            if joined and len(joined) * len(_span(joined)) <= most_cells:
                shared[-1] = joined
            else:
                shared.append(reads)
        first = 0
        for reads in shared:
            span = _span(reads)
            mask = _mask(query, reads, span).repeat(1, 1, groups, 1) if len(reads) > 1 else None
            yield _Call(slice(first, first + len(reads)), slice(span.start, span.stop), mask)
            first += len(reads)


def _span(reads: list[range]) -> range:
    return range(min(slots.start for slots in reads), max(slots.stop for slots in reads))


def _mask(query: Any, reads: list[range], span: range) -> Any:
    slots = torch.arange(span.start, span.stop, device=query.device)
    limits = torch.tensor([(read.start, read.stop) for read in reads], device=query.device)
    hidden = (slots < limits[:, :1]) | (slots >= limits[:, 1:])
    return query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
