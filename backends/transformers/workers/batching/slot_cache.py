"""One key-value cache for all requests, and the attention function that reads it.

A step packs the new tokens of every sequence into one row, with no padding. Each sequence has one run of
slots and reads only that, so its speed depends on neither the size of the cache nor what else is in it.
Short sequences of similar length share one call of the attention kernel, on a padded copy of their slots.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..attention import attention, attention_dtype
from .extents import Extents
from .scheduler import Chunk

# Arguments that change what attention computes, and that plain attention has no place for.
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask", "indices")
# Beyond this many slots, copying a sequence costs more than a call of its own.
LONGEST_GATHERED_ON_A_CPU = 128
LONGEST_GATHERED = 2048
FREE_PADDING = 64  # slots; besides these, padding at most doubles what a sequence reads


class NotBatchable(Exception):
    pass


@dataclass(frozen=True)
class _Call:
    tokens: slice
    slots: Any  # a slice for one sequence; for several, a tensor with as many slots for each
    mask: Any  # None if every token reads every slot


class SlotCache:
    def __init__(self, capacity: int, context: int) -> None:
        self.saw_window = False
        self._context = context  # The plan has room for a copy of this many slots of one layer.
        self._extents = Extents(capacity)
        self._layers: list[tuple[Any, Any]] = []

    def begin_step(self, chunks: list[Chunk]) -> None:
        """Give a slot to each token of the next forward pass."""
        for chunk in chunks:
            self._place(chunk.sequence_id, chunk.start + len(chunk.tokens), chunk.sequence_id, chunk.start)
        extents = [(self._extents.slots[chunk.sequence_id], chunk.start) for chunk in chunks]
        self._runs = [(slots.start, slots[cached:]) for slots, cached in extents]
        self._layer = 0
        self._per_kind: dict[Any, tuple[Any, list[_Call]]] = {}

    def copy(self, source_id: int, sequence_id: int, length: int) -> None:
        self._place(sequence_id, length, source_id, length)

    def allocate(self, sequence_id: int, length: int) -> None:
        """Give a new sequence its slots, to be filled through `tensors`."""
        self._place(sequence_id, length, sequence_id, 0)

    def tensors(self, sequence_id: int) -> list[Any]:
        """Views of a sequence's keys and values, in each layer."""
        slots = self._extents.slots[sequence_id]
        return [_run(tensor, slots) for layer in self._layers for tensor in layer]

    def cut(self, sequence_id: int, length: int) -> None:
        self._extents.cut(sequence_id, length)

    def discard(self) -> None:
        """Free the tensors. This object is never collected, since transformers keeps `attend` registered."""
        self._layers.clear()

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any
    ) -> tuple[Any, None]:
        """transformers calls this once for each layer, in order, with [1, heads, tokens, size] tensors."""
        if self._layer == len(self._layers):
            self._add_layer(key, value, options)
        keys, values = self._layers[self._layer]
        self._layer += 1
        query = query.to(attention_dtype(query.device, query.dtype))
        groups = query.shape[1] // key.shape[1]
        window = options.get("sliding_window")
        kind = (query.device, query.dtype, groups, window)
        if kind not in self._per_kind:
            slots = torch.tensor([slot for _, new in self._runs for slot in new], device=query.device)
            self._per_kind[kind] = slots, list(self._calls(query, groups, window))
        slots, calls = self._per_kind[kind]
        keys.index_copy_(2, slots, key)
        values.index_copy_(2, slots, value)
        outputs = []
        for call in calls:
            attend = _attend_alone if isinstance(call.slots, slice) else _attend_gathered
            outputs.append(attend(query[:, :, call.tokens], keys, values, call, options.get("scaling")))
        output = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        return output.to(value.dtype).contiguous(), None

    def _add_layer(self, key: Any, value: Any, options: dict[str, Any]) -> None:
        if unsupported := [name for name in UNSUPPORTED if options.get(name) is not None]:
            raise NotBatchable(f"its attention takes {unsupported[0]}")
        self.saw_window |= bool(options.get("sliding_window"))
        # Only written slots are ever read. The others stay untouched, and so take no main memory.
        keys = key.new_empty(1, key.shape[1], self._extents.capacity, key.shape[3])
        values = value.new_empty(1, value.shape[1], self._extents.capacity, value.shape[3])
        self._layers.append((keys, values))

    def _place(self, sequence_id: int, length: int, source_id: int, kept: int) -> None:
        """Allocate `length` slots, and fill the first `kept` from the source, which may be the sequence."""
        old = self._extents.slots.get(source_id, range(0))[:kept]
        moves = self._extents.grow(sequence_id, length)
        new = self._extents.slots[sequence_id][:kept]
        if old == new and not moves:
            return
        for layer in self._layers:
            for tensor in layer:
                first = _run(tensor, old).clone()  # The others may move over it.
                for before, after in moves:
                    _run(tensor, after).copy_(_run(tensor, before).clone())
                _run(tensor, new).copy_(first)

    def _calls(self, query: Any, groups: int, window: int | None) -> Iterator[_Call]:
        longest = LONGEST_GATHERED_ON_A_CPU if query.device.type == "cpu" else LONGEST_GATHERED
        shared: list[tuple[list[range], bool]] = []  # the slots that each token reads; may others join?
        for start, new in self._runs:
            reads = [range(max(start, slot + 1 - window) if window else start, slot + 1) for slot in new]
            is_short = len(reads) == 1 and len(reads[0]) <= longest
            if is_short and shared and shared[-1][1] and self._are_alike([*shared[-1][0], *reads]):
                shared[-1][0].extend(reads)
            else:
                shared.append((reads, is_short))
        first = 0
        for reads, is_short in shared:
            tokens = slice(first, first + len(reads))
            make = _gathered_call if is_short and len(reads) > 1 else _lone_call
            yield _Call(tokens, *make(query, reads, groups))
            first = tokens.stop

    def _are_alike(self, reads: list[range]) -> bool:
        shortest, longest = min(map(len, reads)), max(map(len, reads))
        return longest <= 2 * shortest + FREE_PADDING and longest * len(reads) <= self._context


def _run(tensor: Any, slots: range) -> Any:
    return tensor[:, :, slots.start : slots.stop]


def _lone_call(query: Any, reads: list[range], groups: int) -> tuple[slice, Any]:
    span = slice(reads[0].start, reads[-1].stop)
    if len(reads) == 1:
        return span, None
    slots = torch.arange(span.start, span.stop, device=query.device)
    limits = _limits(query, reads)
    return span, _mask(query, (slots < limits[:, :1]) | (slots >= limits[:, 1:])).repeat(1, 1, groups, 1)


def _gathered_call(query: Any, reads: list[range], groups: int) -> tuple[Any, Any]:
    limits = _limits(query, reads)
    slots = limits[:, :1] + torch.arange(max(map(len, reads)), device=query.device)
    mask = _mask(query, slots >= limits[:, 1:])[None, :, None].repeat(1, 1, groups, 1)
    # Each is padded with its own last slot, since a mask would not hide a neighbour's NaN.
    return slots.minimum(limits[:, 1:] - 1).flatten(), mask


def _limits(query: Any, reads: list[range]) -> Any:
    return torch.tensor([(read.start, read.stop) for read in reads], device=query.device)


def _mask(query: Any, hidden: Any) -> Any:
    return query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _attend_alone(query: Any, keys: Any, values: Any, call: _Call, scale: float | None) -> Any:
    # Query heads that share a key head become extra rows, so that the cache is read once.
    rows = query.reshape(1, keys.shape[1], -1, query.shape[-1])
    output = attention(rows, keys[:, :, call.slots], values[:, :, call.slots], call.mask, scale)
    return output.reshape(1, query.shape[1], -1, values.shape[-1]).transpose(1, 2)


def _attend_gathered(query: Any, keys: Any, values: Any, call: _Call, scale: float | None) -> Any:
    """Attention for several sequences in one call, with key heads as its batch, sequences as its heads."""
    _, heads, sequences, size = query.shape
    key_heads = keys.shape[1]
    rows = query.reshape(key_heads, -1, sequences, size).transpose(1, 2)
    keys = keys.index_select(2, call.slots).view(key_heads, sequences, -1, keys.shape[-1])
    values = values.index_select(2, call.slots).view(key_heads, sequences, -1, values.shape[-1])
    output = attention(rows, keys, values, call.mask, scale, head_axis=0)
    return output.transpose(0, 1).reshape(1, sequences, heads, -1)
