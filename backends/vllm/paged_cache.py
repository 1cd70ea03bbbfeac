"""The size of vLLM's KV cache: one pool of equal pages, for groups with equally many layers."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from launcher.backend import LayerCache, Model, RecurrentState, Setup

from .releases import FOR_CUDA_12, Release

LARGEST_BLOCK_TOKENS = 128  # on the CPU, and with some attention kernels


@dataclass(frozen=True)
class CacheBytes:
    """Bytes on the fullest device."""

    one_request: int  # of full context
    total: int


@dataclass(frozen=True)
class _Kind:
    name: str  # as in LayerCache, or "state"
    size: int  # bytes for each token, or of one state
    window: int = 0


def cache_bytes(model: Model, setup: Setup, step_tokens: int, release: Release) -> CacheBytes:
    is_old = release is FOR_CUDA_12
    layers: dict[_Kind, list[int]] = defaultdict(list)
    for cache, alike in model.shape.layers_by_cache.items():
        layers[_attention(cache, setup)] += alike
    for state in model.shape.states:
        layers[_Kind("state", _state_bytes(state, model, setup))].append(state.layer)
    if not any(kind.size for kind in layers):
        return CacheBytes(0, 0)
    groups = _groups(_merged(layers) if setup.stages * setup.nodes == 1 else layers)
    width = _layers_in_a_block(groups, model, setup)
    kinds = [kind for kind, _ in groups]
    state_groups = sum(kind.name == "state" for kind in kinds)
    # With the prefix cache, which only newer releases use here, a request keeps two copies of its state.
    state_pages = 1 if is_old else 3
    guesses = setup.speculation.tokens  # Each has a state of its own.
    # Newer releases schedule the next step while one runs.
    steps_in_flight = 1 if is_old else 1 + setup.stages * setup.nodes
    requests = setup.cache_tokens / setup.context

    def with_blocks_of(tokens: int) -> CacheBytes:
        page = _page_bytes(kinds, tokens)
        pages, most_pages = (
            sum(_attention_pages(kind, page, setup.context, step_tokens * steps) for kind in kinds)
            for steps in (1, steps_in_flight)
        )
        spare = 1 + most_pages - pages  # It keeps one page for itself.
        states = state_groups * (setup.concurrency * (1 + guesses) + (state_pages - 1) * math.ceil(requests))
        total = math.ceil(pages * requests) + states + spare
        return CacheBytes(
            (pages + (state_pages + guesses) * state_groups) * width * page, total * width * page
        )

    usual = with_blocks_of(_block_tokens(model, setup, release))
    if state_groups:  # Its blocks are far larger already.
        return usual
    return CacheBytes(usual.one_request, max(usual.total, with_blocks_of(LARGEST_BLOCK_TOKENS).total))


def _merged(layers: dict[_Kind, list[int]]) -> dict[_Kind, list[int]]:
    """Merge layers that differ only in width, as a draft's do, into one kind with their mean size."""
    if len({(kind.name, kind.window) for kind in layers}) > 1:
        return layers
    every = [layer for alike in layers.values() for layer in alike]
    mean = math.ceil(sum(kind.size * len(alike) for kind, alike in layers.items()) / len(every))
    return {replace(next(iter(layers)), size=mean): every}


def _groups(layers: dict[_Kind, list[int]]) -> list[tuple[_Kind, list[int]]]:
    """Divide the layers of each kind into groups. vLLM pads all groups to one size."""
    counts = [len(alike) for alike in layers.values()]
    size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    shares = {kind: math.ceil(len(alike) / size) for kind, alike in layers.items()}
    return [(kind, layers[kind][n::count]) for kind, count in shares.items() for n in range(count)]


def _layers_in_a_block(groups: list[tuple[_Kind, list[int]]], model: Model, setup: Setup) -> int:
    """The most layers that one group has in one pipeline stage."""
    stages = setup.stages * setup.nodes
    if stages == 1:
        return max(len(layers) for _, layers in groups)
    sizes = [model.shape.layers // stages] * stages
    for extra in range(model.shape.layers % stages):  # The last stage has the output layer instead.
        sizes[-2 - extra] += 1
    spans = [range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(stages)]
    return max(sum(layer in span for layer in layers) for _, layers in groups for span in spans)


def _block_tokens(model: Model, setup: Setup, release: Release) -> int:
    shape = model.shape
    if setup.device.kind == "cpu" or (shape.states and shape.has_latent_attention):
        return LARGEST_BLOCK_TOKENS
    return release.block_tokens


def _page_bytes(kinds: list[_Kind], block_tokens: int) -> int:
    """A page holds a block of the widest layer, or one recurrent state."""
    block = block_tokens * max((kind.size for kind in kinds if kind.name != "state"), default=1)
    state = max((kind.size for kind in kinds if kind.name == "state"), default=0)
    return block * max(1, math.ceil(state / block))


def _attention_pages(kind: _Kind, page: int, context: int, in_flight: int) -> int:
    if kind.name == "state":
        return 0
    is_sliding = kind.name == "sliding"  # Its window may begin within a block.
    tokens = min(context, kind.window - is_sliding + in_flight) if kind.window else context
    return math.ceil(tokens * kind.size / page) + is_sliding


def _attention(cache: LayerCache, setup: Setup) -> _Kind:
    """Key heads are copied if devices outnumber them."""
    heads = max(1, cache.heads // setup.tensor_parallel)
    value_bytes = 1 if setup.cache_bits == 8 else setup.value_bytes
    return _Kind(cache.kind, heads * cache.head_values * value_bytes, cache.window)


def _state_bytes(state: RecurrentState, model: Model, setup: Setup) -> int:
    config = model.text_config
    is_float32 = (
        setup.device.kind == "cpu"
        or "linear_attn_config" in config
        or config.get("mamba_ssm_dtype") == "float32"
        or (model.text_type == "nemotron_h" and config.get("mamba_ssm_cache_dtype", "float32") == "float32")
    )
    kernel = config.get("linear_conv_kernel_dim") or 4  # The convolution also keeps each guess's input.
    whole = state.convolution_values * (kernel - 1 + setup.speculation.tokens) // max(1, kernel - 1)
    whole *= setup.value_bytes
    whole += state.state_values * (4 if is_float32 else setup.value_bytes)
    return whole // setup.tensor_parallel
