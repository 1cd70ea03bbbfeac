"""vLLM's cache, as it lays it out: one pool of equal pages, and groups that have equally many layers."""

import math
from collections import Counter
from dataclasses import dataclass

from launcher.backend import LayerCache, Model, RecurrentState, Setup

BLOCK_TOKENS = 16
STATE_VALUE_BYTES = 4  # float32, which most recurrent models ask for
STATE_PAGES = 2  # for one request: its state, and a copy for the prefix cache


@dataclass(frozen=True)
class Cache:
    """Bytes on the fullest device."""

    one_request: int  # of full context
    total: int


@dataclass(frozen=True)
class _Kind:
    token_bytes: int  # 0 for a recurrent state
    window: int = 0


def cache_bytes(model: Model, setup: Setup, step_tokens: int, steps_in_flight: int) -> Cache:
    shape, stages = model.shape, setup.stages * setup.nodes
    caches = []
    for stage in range(stages):
        layers = range(shape.layers * stage // stages, shape.layers * (stage + 1) // stages)
        kinds = Counter(_kind(cache, setup) for cache in shape.caches if cache.layer in layers)
        states = [_state_bytes(state, setup) for state in shape.states if state.layer in layers]
        if kinds or any(states):
            caches.append(_of_stage(kinds, states, setup, step_tokens, steps_in_flight))
    return max(caches, key=lambda cache: cache.total, default=Cache(0, 0))


def _of_stage(
    kinds: Counter[_Kind], states: list[int], setup: Setup, step_tokens: int, steps_in_flight: int
) -> Cache:
    # A page holds a block of the widest layer, or one recurrent state.
    block = BLOCK_TOKENS * max((kind.token_bytes for kind in kinds), default=1)
    page = block * max(1, math.ceil(max(states, default=0) / block))
    counts = [*kinds.values(), *([len(states)] if states else [])]
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)  # The last of a kind is padded.
    state_groups = math.ceil(len(states) / group)

    def attention_pages(in_flight: int) -> int:
        pages = 0
        for kind, layers in kinds.items():
            tokens = min(setup.context, kind.window - 1 + in_flight) if kind.window else setup.context
            blocks = math.ceil(tokens * kind.token_bytes / page) + bool(kind.window)
            pages += math.ceil(layers / group) * blocks
        return pages

    pages = attention_pages(step_tokens)
    requests = setup.cache_tokens / setup.context
    # It keeps one page for itself, and room for the windows of each further step that is in flight.
    spare = 1 + attention_pages(step_tokens * steps_in_flight) - pages
    state_pages = state_groups * (setup.concurrency + (STATE_PAGES - 1) * math.ceil(requests))
    total = math.ceil(pages * requests) + state_pages + spare
    return Cache((pages + STATE_PAGES * state_groups) * group * page, total * group * page)


def _kind(cache: LayerCache, setup: Setup) -> _Kind:
    """Key heads are copied if devices outnumber them. A chunked layer is given room for the whole context."""
    heads = max(1, cache.heads // setup.tensor_parallel)
    value_bytes = 1 if setup.cache_bits == 8 else setup.value_bytes
    return _Kind(heads * cache.head_values * value_bytes, cache.window if cache.kind == "sliding" else 0)


def _state_bytes(state: RecurrentState, setup: Setup) -> int:
    whole = state.convolution_values * setup.value_bytes + state.state_values * STATE_VALUE_BYTES
    return whole // setup.tensor_parallel
