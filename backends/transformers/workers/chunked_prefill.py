"""Reads a long prompt a chunk at a time, so that a forward pass needs little memory.

`generate` prepares its inputs for the whole prompt, since it knows each family's positions and token types.
Its first forward pass is then split up here, and leaves out the tokens that a cache already holds.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from .image_features import PromptImages
from .last_conversation import Past, cache_in

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


class Abandoned(Exception):
    """The client left while its prompt was read."""


class ChunkedPrefill:
    def __init__(self, model: Any, step_tokens: int) -> None:
        self._model = model
        self._step_tokens = step_tokens
        # In families such as Gemma's, the tokens of one image all attend to each other.
        self._has_blocks = hasattr(sys.modules[type(model).__module__], "get_block_sequence_ids_for_mask")

    @contextmanager
    def after(self, past: Past, images: PromptImages | None, is_wanted: Callable[[], bool]) -> Iterator[None]:
        """While this is open, the model's next forward pass is in chunks, and begins where `past` ends."""
        model = self._model
        forward = model.forward

        @wraps(forward)  # `generate` reads its signature.
        def in_chunks(**inputs: Any) -> Any:
            model.forward = forward
            inputs |= past.cache
            for start, end in self._chunks(inputs, len(past.tokens)):
                if not is_wanted():
                    raise Abandoned
                features = images.inputs_for(start, end) if images else {}
                output = model(**self._part_of(inputs, start, end), **features)
                inputs |= cache_in(output)
            return output

        model.forward = in_chunks
        try:
            yield
        finally:
            model.forward = forward

    def _chunks(self, inputs: dict[str, Any], start: int) -> Iterator[tuple[int, int]]:
        """Where each chunk starts and ends. None ends inside a block of tokens that attend both ways."""
        length = inputs["input_ids"].shape[1]
        types = [inputs[name] for name in TOKEN_TYPES if inputs.get(name) is not None]
        in_block = types[0][0].tolist() if self._has_blocks and types else [0] * length
        while start < length:
            end = min(length, start + self._step_tokens)
            while end < length and in_block[end - 1] and in_block[end]:
                end += 1
            yield start, end
            start = end

    def _part_of(self, inputs: dict[str, Any], start: int, end: int) -> dict[str, Any]:
        # What makes the attention mask covers the cached tokens too.
        firsts = {"input_ids": start, "position_ids": start, "attention_mask": 0}
        firsts |= dict.fromkeys(TOKEN_TYPES, 0 if self._has_blocks else start)
        given = {name: first for name, first in firsts.items() if inputs.get(name) is not None}
        whole = {name: value for name, value in inputs.items() if name != "mm_encoder_outputs"}
        return whole | {name: inputs[name][..., first:end].contiguous() for name, first in given.items()}
