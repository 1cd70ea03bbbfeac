"""A transformers model, made to take the tokens of many sequences in one row."""

from itertools import accumulate
from typing import Any

import torch
from transformers import AttentionInterface

from ..trial import are_alike, trial_tokens
from .scheduler import Chunk
from .slot_cache import NotBatchable, SlotCache

ATTENTION = "stoker_shared_cache"


class PackedModel:
    most_scored_tokens = 64  # Each takes a row of logits, as long as the vocabulary.

    def __init__(self, model: Any, context: int, capacity: int) -> None:
        self._model = model
        self.cache = SlotCache(capacity, context)

    @classmethod
    def if_possible(cls, model: Any, context: int, capacity: int) -> "PackedModel | None":
        """Wrap the model for batching. If a trial batch gives other logits, restore it and return None."""
        original = model.config._attn_implementation
        packed = cls(model, context, capacity)
        try:
            packed._replace_attention(context)
        except (NotBatchable, TypeError, ValueError, AttributeError) as reason:
            print(f"Requests cannot be batched: {reason}", flush=True)
            model.set_attn_implementation(original)
            packed.cache.discard()
            return None
        return packed

    def forward(self, chunks: list[Chunk]) -> Any:
        device = self._model.device
        positions = [chunk.start + step for chunk in chunks for step in range(len(chunk.tokens))]
        # A list: accelerate would move a tensor to the first card, and it indexes one on the last.
        ends = zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks), strict=True)
        last = [row for chunk, end in ends for row in range(end - chunk.rows, end)]
        self.cache.begin_step(chunks)
        output = self._model(
            input_ids=torch.tensor([[token for chunk in chunks for token in chunk.tokens]], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=last,
            use_cache=False,
        )
        logits = output.logits[0]
        return logits if len(logits) == len(last) else logits[last]  # Some classes compute them all.

    def release(self, sequence_id: int) -> None:
        self.cache.cut(sequence_id, 0)

    def _replace_attention(self, context: int) -> None:
        config = self._model.config
        if not getattr(self._model, "_supports_attention_backend", False):
            raise NotBatchable("its attention cannot be replaced")
        layer_types = set(getattr(config, "layer_types", None) or ())
        if unknown := layer_types - {"full_attention", "sliding_attention"}:
            raise NotBatchable(f"it has layers of type {min(unknown)}")
        tokens = trial_tokens(self._model)
        alone = self._model(input_ids=torch.tensor([tokens], device=self._model.device), use_cache=False)

        AttentionInterface.register(ATTENTION, self.cache.attend)
        self._model.set_attn_implementation(ATTENTION)
        first, second = 0, 1
        self.forward([Chunk(first, 0, [21, 22, 23]), Chunk(second, 0, tokens[:4])])
        batched = self.forward([Chunk(first, 3, [24]), Chunk(second, 4, tokens[4:])])[-1]
        self.release(first)
        self.release(second)
        if not are_alike(self._model, batched, alone.logits[0, -1]):
            raise NotBatchable("a trial batch gave other logits than the model alone")
        slides = not layer_types or "sliding_attention" in layer_types
        window = getattr(config, "sliding_window", None) or context
        if slides and window < context and not self.cache.saw_window:
            raise NotBatchable("its sliding window is applied outside of attention")
