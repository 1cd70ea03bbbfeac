"""vLLM's memory, and the flags that decide it: ours from the plan, and the user's read into it.

The constants are fitted to what vLLM logged on real cards; docs/performance.md has the errors.
"""

import math
from dataclasses import replace

from launcher.backend import GIB, MIB, Job, Memory, Model, Overrides, Setup, as_dtype

from .. import common
from . import parallel, releases
from .paged_cache import cache_bytes

DEVICE_CONTEXT = 850 * MIB  # CUDA's, and its libraries' workspaces
NCCL = 512 * MIB  # its buffers on each device
NCCL_OVER_NVLINK = 3 * GIB
ALL_TO_ALL = 480 * MIB  # more, for a mixture of experts
LATENT_WORKSPACE = 384 * MIB
GRAPHS = 460 * MIB  # from 256 sequences on
GRAPHS_PER_LAYER = 15 * MIB
GRAPHS_FOR_EXPERTS = 300 * MIB
MARLIN_TILE = 64
MXFP4_PADDING = 0.12
# With a fixed cache it only checks that this share is free, so a true one could only make the start fail.
NOMINAL_SHARE = "0.05"
NOMINAL_CACHE = 16 * MIB  # An encoder allocates none, but with 0 it would size one from that share.
ALIASES = {
    "--tensor-parallel-size": ("-tp",),
    "--pipeline-parallel-size": ("-pp",),
    "--data-parallel-size": ("-dp",),
    "--kv-cache-memory-bytes": ("--kv-cache-memory", "--gpu-memory-utilization", "--num-gpu-blocks-override"),
    "--gpu-memory-utilization": ("--num-gpu-blocks-override",),
}


def read_overrides(job: Job) -> Overrides:
    given = job.arguments
    cache = _given_cache_bytes(job)
    cache_type = given.text("--kv-cache-dtype")
    cache_bits = None
    if cache_type is not None:
        cache_bits = 8 if "8" in cache_type else 16
    quantizes = (given.text("--quantization", "-q") or "").startswith("fp8")
    blocks = given.number("--num-gpu-blocks-override")
    cache_tokens = None
    if blocks:
        cache_tokens = blocks * (given.number("--block-size") or releases.choose(job)[0].block_tokens)
    return Overrides(
        context=given.number("--max-model-len"),
        concurrency=given.number("--max-num-seqs"),
        cache_tokens=cache_tokens,
        cache_bytes=cache,
        memory_share=None if cache or blocks else given.share("--gpu-memory-utilization"),
        cache_bits=cache_bits,
        dtype=as_dtype(given.text("--dtype")),
        quantize="8bit" if quantizes and not job.model.weights.quantization else None,
        tensor_parallel=given.number("--tensor-parallel-size", "-tp"),
        pipeline_parallel=given.number("--pipeline-parallel-size", "-pp"),
        data_parallel=given.number("--data-parallel-size", "-dp"),
        has_own_template=given.has("--chat-template"),
    )


def serving_memory(job: Job, setup: Setup, release: releases.Release, dequantize: bool) -> Memory:
    step = step_tokens(job, setup)
    if job.model.pooling:  # A decoder holds a whole batch in its cache.
        setup = replace(setup, cache_size=setup.largest_pass)
    cache = cache_bytes(_with_draft_layers(job, setup), setup, step, release)
    offloaded = (job.arguments.number("--cpu-offload-gb") or 0) * GIB
    weights = _weight_bytes(job.model, setup, dequantize)  # with those of its prediction heads
    overhead = runtime_bytes(job, setup) + _activation_bytes(job, setup, step)
    if job.draft and "draft" in setup.speculation.methods:
        weights += _weight_bytes(job.draft, setup.for_draft(), dequantize=False)
        overhead += GRAPHS_PER_LAYER * job.draft.shape.layers
        overhead += common.hidden_state_bytes(job.draft, setup, step)
    host = setup.copies * GIB + len(setup.devices) * (3 * GIB + min(weights, offloaded))
    if job.device.kind == "cpu":  # Its two processes are in the same memory as the model.
        overhead += GIB // 2
        host = 0
    cache_total = max(cache.total, _given_cache_bytes(job) or 0)
    return Memory(max(0, weights - offloaded), cache_total, overhead, host, kv_cache_min=cache.one_request)


def sizing_options(job: Job, setup: Setup, memory: Memory) -> tuple[str, ...]:
    stages = setup.stages * setup.nodes
    return job.arguments.other_options(
        ALIASES,
        dtype=setup.dtype,
        max_model_len=setup.context,
        max_num_seqs=setup.concurrency,
        # It raises its own default to hold the largest image.
        max_num_batched_tokens=None if job.model.vision else step_tokens(job, setup),
        kv_cache_dtype="fp8" if setup.cache_bits == 8 else None,
        kv_cache_memory_bytes=memory.kv_cache or NOMINAL_CACHE,
        gpu_memory_utilization=NOMINAL_SHARE,
        tensor_parallel_size=setup.tensor_parallel,
        pipeline_parallel_size=stages if stages > 1 else None,
        data_parallel_size=setup.copies if setup.copies > 1 else None,
    )


def _with_draft_layers(job: Job, setup: Setup) -> Model:
    """The model with a draft's layers or its prediction heads added, since they share its cache."""
    model = job.model
    shape = model.shape
    methods = setup.speculation.methods
    if job.draft and "draft" in methods:
        added = job.draft.shape.caches
    elif "mtp" in methods:
        added = tuple(c for c in shape.caches if not c.window)[-1:] * max(1, model.weights.prediction_layers)
    else:
        return model
    last = (replace(cache, layer=shape.layers - 1) for cache in added)  # They are in the last stage.
    return replace(model, shape=replace(shape, caches=(*shape.caches, *last)))


def _given_cache_bytes(job: Job) -> int | None:
    return job.arguments.number("--kv-cache-memory-bytes", "--kv-cache-memory")


def step_tokens(job: Job, setup: Setup) -> int:
    """The most tokens in one forward pass: --max-num-batched-tokens."""
    if given := job.arguments.number("--max-num-batched-tokens"):
        return given
    if job.model.pooling:
        return max(setup.largest_pass, setup.concurrency)
    is_large = setup.device.memory_total >= 70 * GIB and setup.device.kind != "cpu"
    # This mode doubles vLLM's default, which our flag would replace.
    factor = 2 if parallel.performance_mode(job) == "throughput" else 1
    if job.model.vision and setup.device.memory_total >= 160 * GIB:
        return factor * 16384
    if job.model.vision:
        return factor * (8192 if is_large else 2560)
    usual = factor * (8192 if is_large and setup.concurrency >= 64 else 2048)
    draft_tokens = setup.speculation.tokens and setup.speculation.tokens + 1  # A draft takes one more slot.
    return max(usual, setup.concurrency * (1 + draft_tokens))


def _weight_bytes(model: Model, setup: Setup, dequantize: bool) -> int:
    """The weights with their padding, a vision encoder's buffers, and the tables of rotary positions."""
    shape = model.shape
    padding = _expert_padding(model) // setup.shares
    head_sizes = {cache.head_values // 2 for cache in shape.caches if cache.kind != "latent"}
    positions = shape.context * sum(head_sizes) * setup.value_bytes  # Every device has them whole.
    vision = common.VISION_ENCODER if model.vision else 0
    return setup.weight_bytes(model, dequantize) + padding + positions + vision


def _expert_padding(model: Model) -> int:
    """The 4-bit kernels round each expert's width up to whole tiles and groups."""
    stored = model.weights.quantization
    if stored is None or stored.bits > 4 or not model.shape.experts:
        return 0
    if stored.method == "mxfp4":
        return int(model.weights.packed_bytes * MXFP4_PADDING)
    width = model.shape.expert_intermediate or model.shape.intermediate
    added = -width % math.lcm(MARLIN_TILE, stored.group_size)
    return int(model.weights.packed_bytes * (added / width))


def runtime_bytes(job: Job, setup: Setup) -> int:
    """The context, the graphs and the buffers for communication, which stay on a device even in sleep."""
    shape = job.model.shape
    graphs = GRAPHS + GRAPHS_PER_LAYER * shape.layers // setup.stages
    if shape.experts:
        graphs += GRAPHS_FOR_EXPERTS
    captured = 0 if job.arguments.has("--enforce-eager") else 0.4 + 0.6 * min(1, setup.concurrency / 256)
    total = DEVICE_CONTEXT + int(graphs * captured)
    if setup.shares > 1 or (shape.experts and setup.copies > 1):  # Copies share their experts.
        has_nvlink = setup.device.capability[:1] in ((9,), (10,))
        total += NCCL_OVER_NVLINK if has_nvlink and setup.tensor_parallel > 1 else NCCL
        if shape.experts:
            total += ALL_TO_ALL
    if shape.has_latent_attention:
        total += LATENT_WORKSPACE
    return total


def _activation_bytes(job: Job, setup: Setup, step: int) -> int:
    """The forward pass or the sampler, whichever is larger; the experts' workspace stays through both."""
    model = job.model
    shape = model.shape
    forward = common.forward_bytes(model, setup, step)
    rows = 0 if model.pooling else setup.concurrency * (1 + setup.speculation.tokens)
    sampler = int(common.SAMPLER_BYTES * rows * shape.vocabulary)
    width = shape.expert_intermediate or shape.intermediate
    if not parallel.is_expert_parallel(job, len(setup.devices) // setup.stages):
        width //= setup.tensor_parallel * setup.copies
    per_expert = (max(2 * width, shape.hidden) + max(width, shape.hidden)) * setup.value_bytes
    routed = step * setup.copies  # Each device's experts get the tokens of all copies.
    return max(forward, sampler) + (routed * shape.active_experts * per_expert if shape.experts else 0)
