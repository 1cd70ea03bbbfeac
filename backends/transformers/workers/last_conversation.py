"""Prefix caching without batching: the next request may reuse the KV cache of the last one."""

import io
import pkgutil
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import torch
from transformers import cache_utils

from .batching.prefixes import FEWEST_REUSED_TOKENS, common_length
from .saved_state import Held

# Past these lengths, such rope rescales every position, and keys that were cached before are wrong.
RESCALED_FROM = {
    "dynamic": "max_position_embeddings",
    "longrope": "original_max_position_embeddings",
    "su": "original_max_position_embeddings",
}
MASK_CELLS_PER_HIDDEN_VALUE = 3
CACHE_NAMES = ("cache", "past_key_values")  # the newer first


@dataclass
class Past:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # under the name that the model takes it by

    def take_from(self, output: Any, tokens: list[int]) -> None:
        self.cache = cache_in(output)
        self.tokens = list(tokens) if self.cache else []

    def cut(self, length: int) -> bool:
        """Keep only the first tokens. False if the cache cannot: a recurrent state or a sliding window."""
        if surplus := len(self.tokens) - length:
            if not all(map(_holds_every_token, self.cache.values())):
                return False
            for cache in self.cache.values():
                cache.crop(-surplus)
            del self.tokens[length:]
        return True


class LastConversation:
    """The one cache that is kept between requests. It can be written to a file, and read back."""

    def __init__(self) -> None:
        self.past = Past()
        self.example = Past()  # a short one, which shows the classes that a file may name

    def held(self) -> list[Held]:
        tokens = self.past.tokens
        return [Held(hash(tuple(tokens)), len(tokens), 0)] if len(tokens) >= FEWEST_REUSED_TOKENS else []

    def save(self, held_id: int, file: BinaryIO) -> None:
        torch.save([self.past.tokens, self.past.cache], file)

    def clear(self) -> None:
        self.past = Past()

    def restore(self, file: BinaryIO) -> int | None:
        if self.past.tokens:
            return None
        with torch.serialization.safe_globals(_classes_in(self.example.cache)):
            self.past = Past(*torch.load(file, weights_only=True))
        return self.held()[0].id


def _classes_in(cache: dict[str, Any]) -> list[Any]:
    """What a pickle of this cache names, besides tensors and plain values."""
    pickled = io.BytesIO()
    torch.save(cache, pickled)
    pickled.seek(0)
    return list(map(pkgutil.resolve_name, torch.serialization.get_unsafe_globals_in_checkpoint(pickled)))


def cache_in(output: Any) -> dict[str, Any]:
    """The cache in a model's output, under one name. Some releases of transformers give it two."""
    return next(({name: output[name]} for name in CACHE_NAMES if name in output), {})


def continued(past: Past, tokens: list[int], config: Any, in_chunks: bool) -> Past:
    """The part of the last request's cache that these tokens can reuse. It may be empty."""
    length = common_length(past.tokens, tokens[:-1])
    width = getattr(config, "hidden_size", 0)
    # Going on needs a mask, which must fit in what the plan has for the tokens that are not read again.
    has_room = (len(tokens) - length) * len(tokens) <= MASK_CELLS_PER_HIDDEN_VALUE * width * length
    is_safe = (in_chunks or has_room) and not _rescales(config, max(len(tokens), len(past.tokens)))
    return past if length >= FEWEST_REUSED_TOKENS and is_safe and past.cut(length) else Past()


def _holds_every_token(cache: Any) -> bool:
    is_plain = type(cache) is cache_utils.DynamicCache
    return is_plain and all(type(layer) is cache_utils.DynamicLayer for layer in cache.layers)


def _rescales(config: Any, length: int) -> bool:
    if getattr(config, "use_dynamic_ntk", False):  # Qwen's own code
        return bool(length > getattr(config, "seq_length", 0))
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    name = RESCALED_FROM.get(rope.get("rope_type") or rope.get("type") or "")
    return name is not None and length > (getattr(config, name, None) or rope.get(name, 0))
