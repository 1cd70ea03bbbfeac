"""One key-value cache for all requests, and the attention function that reads it.

A step packs the new tokens of every sequence into one row, with no padding. Each token is stored in any free
slot of the cache, and a mask lets it see only the earlier slots of its own sequence. So the cache has a fixed
size, and a sequence joins or leaves without anything being moved.
"""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

FREE = -1
# Arguments that change what attention computes, and that plain attention has no place for.
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask", "indices")


class NotBatchable(Exception):
    pass


class SharedCache:
    def __init__(self, capacity: int) -> None:
        self.saw_window = False
        self._sequence_id = torch.full((capacity,), FREE)
        self._position = torch.zeros(capacity, dtype=torch.long)
        self._layers: list[tuple[Any, Any]] = []

    def begin_step(self, sequence_ids: Any, positions: Any) -> None:
        """Give a slot to each token of the next forward pass."""
        self._slots = (self._sequence_id == FREE).nonzero()[: len(sequence_ids), 0]
        self._sequence_id[self._slots], self._position[self._slots] = sequence_ids, positions
        used = torch.isin(self._sequence_id, sequence_ids.unique()).nonzero()
        self._span = slice(int(used[0]), int(used[-1]) + 1)
        self._layer = 0
        self._per_device: dict[Any, tuple[Any, Any]] = {}

    def release(self, sequence_id: int, wipe: bool = False) -> None:
        slots = (self._sequence_id == sequence_id).nonzero()[:, 0]
        self._sequence_id[slots] = FREE
        for layer in self._layers if wipe else ():  # A mask does not hide a NaN.
            for tensor in layer:
                tensor.index_fill_(2, slots.to(tensor.device), 0)

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any
    ) -> tuple[Any, None]:
        """transformers calls this once for each layer, in order, with [1, heads, tokens, size] tensors."""
        if self._layer == len(self._layers):
            self._add_layer(key, value, options)
        keys, values = self._layers[self._layer]
        self._layer += 1
        _, heads, tokens, _ = query.shape
        groups = heads // key.shape[1]
        slots, mask = self._slots_and_mask(query, groups, options.get("sliding_window"))
        keys.index_copy_(2, slots, key)
        values.index_copy_(2, slots, value)
        # Query heads that share a key head become extra rows, so that the cache is read once.
        rows = query.reshape(1, -1, groups * tokens, query.shape[-1])
        output = scaled_dot_product_attention(
            rows, keys[:, :, self._span], values[:, :, self._span], mask, scale=options.get("scaling")
        )
        return output.reshape(1, heads, tokens, -1).transpose(1, 2).contiguous(), None

    def _add_layer(self, key: Any, value: Any, options: dict[str, Any]) -> None:
        if unsupported := [name for name in UNSUPPORTED if options.get(name) is not None]:
            raise NotBatchable(f"its attention takes {unsupported[0]}")
        self.saw_window |= bool(options.get("sliding_window"))
        keys, values = (
            new.new_zeros(1, new.shape[1], len(self._sequence_id), new.shape[3]) for new in (key, value)
        )
        self._layers.append((keys, values))

    def _slots_and_mask(self, query: Any, groups: int, window: int | None) -> tuple[Any, Any]:
        kind = (query.device, query.dtype, groups, window)
        if kind not in self._per_device:
            own, cached = self._position[self._slots, None], self._position[self._span]
            hidden = (self._sequence_id[self._slots, None] != self._sequence_id[self._span]) | (cached > own)
            if window:
                hidden |= cached <= own - window
            mask = query.new_zeros(hidden.shape).masked_fill_(hidden.to(query.device), -torch.inf)
            self._per_device[kind] = self._slots.to(query.device), mask.repeat(groups, 1)[None, None]
        return self._per_device[kind]
