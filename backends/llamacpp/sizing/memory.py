"""How much memory llama.cpp takes, to serve and to convert."""

from dataclasses import replace
from itertools import pairwise
from operator import add
from typing import NamedTuple

from launcher.backend import GIB, MIB, ConversionCost, Job, Memory, Model, Setup

from ..conversion.converter import has_second_pass
from ..conversion.convertible import has_projector
from ..conversion.packing import NVFP4, kept_format
from ..planned_flags import planned_flags
from ..server_flags import prediction_layers
from . import layer_split
from .kv_cache import KvCache

PROCESS = 60 * MIB
DEVICE_RUNTIME = 600 * MIB  # measured with CUDA
HOST_RUNTIME = 512 * MIB
VISION_ENCODER = 384 * MIB  # an estimate
SAMPLER_BYTES = 24  # for each slot and each token of the vocabulary
MOST_STATES_READ = 6  # by a drafter, for each token: EAGLE-3 reads three layers and DFlash about five
WIDEST_MATRIX_SHARE = 0.43  # of a layer's three; Q4_K_M gives one of them six bits
CONVERTER_PROCESS = 700 * MIB
# Measured with SmolLM2-1.7B.
CONVERTER_START_SECONDS = 8
CONVERTED_BYTES_PER_SECOND = 200e6
QUANTIZED_VALUES_PER_SECOND = 24e6  # on each core
Q8_0 = 8.5  # bits for each value
Q6_K = 6.5625
# Bits in the layers, and in the input embedding. K-quants need rows that are a multiple of 256; the third
# figure is for the wider types that other rows fall back to.
BITS = {
    "8bit": (Q8_0, Q8_0, Q8_0),
    "6bit": (6.6, Q6_K, Q8_0),
    "5bit": (5.72, 5.5, 6.6),
    "4bit": (4.87, 4.5, 6.1),
}


class Placed(NamedTuple):
    """What one device holds."""

    layers: int
    weights: int
    cache: int


def serving_memory(job: Job, setup: Setup, limits_logits: bool) -> Memory:
    """`limits_logits`: the build has rows of logits only for the slots' tokens, and not for a whole step."""
    return _total_memory(cache_for(job, setup), limits_logits)


def cache_for(job: Job, setup: Setup) -> KvCache:
    """The cache. Where offloaded weights fill the main memory, its copies there get only what is left."""
    flags, setup = planned_flags(job, setup)
    if not setup.spills:
        return KvCache(job, setup, flags)
    needed = _total_memory(KvCache(job, setup, flags, room_for_copies=0)).host
    machine = job.machine
    room = min(machine.memory_free, machine.host.memory_unused - machine.margin(machine.host))
    return KvCache(job, setup, flags, max(0, room - needed))


def _total_memory(cache: KvCache, limits_logits: bool = False) -> Memory:
    outputs = 0 if cache.job.model.pooling else cache.flags.step_tokens
    if limits_logits:
        outputs = min(outputs, cache.setup.concurrency * (1 + cache.setup.speculation.tokens))
    own = _model_memory(cache, outputs)
    added = _speculation_memory(cache)
    total = Memory(
        own.weights + added.weights,
        own.kv_cache + added.kv_cache,
        own.overhead + added.overhead,
        own.host + added.host,
    )
    if cache.setup.device.kind == "cpu":
        return replace(total, overhead=total.overhead + total.host, host=0)
    return total


def _speculation_memory(cache: KvCache) -> Memory:
    """What speculative decoding adds. All of it is counted on the fullest device."""
    setup = cache.setup
    methods = setup.speculation.methods
    shape = cache.job.model.shape
    if not methods:
        return Memory(0, 0, 0)
    # Each draft token has a row of logits on the host. A CPU computes them in a buffer of its own first.
    rows = min(cache.flags.batch_tokens, setup.concurrency * (1 + setup.speculation.tokens))
    if setup.device.kind == "cpu":
        rows += min(rows, cache.flags.step_tokens)
    host = 4 * shape.vocabulary * rows
    if not {"draft", "mtp"} & set(methods):
        return Memory(0, 0, 0, host)
    drafting = cache.job.for_draft() if "draft" in methods else cache.job
    draft = KvCache(drafting, setup.for_draft(), cache.flags.for_draft)
    compute = _compute_bytes(draft, outputs=setup.concurrency)
    host += SAMPLER_BYTES * shape.vocabulary * setup.concurrency
    drafts_by = "mtp" if "mtp" in methods else drafting.model.drafts_by
    if drafts_by:  # The model's hidden states pass through the host.
        states = 2 if drafts_by == "mtp" else MOST_STATES_READ
        host += 4 * states * shape.hidden * cache.flags.batch_tokens
    # A model's own heads are among its weights.
    layers, embedding = (0, 0) if "mtp" in methods else _weight_bytes(drafting.model, draft.setup)
    if drafts_by != "mtp":
        return Memory(layers, sum(draft.layer_bytes), compute, host + embedding + draft.checkpoint_bytes)
    heads = max(1, prediction_layers(drafting.model)) * draft.widest_layer_bytes
    return Memory(layers, heads, compute, host + embedding)


def _model_memory(cache: KvCache, outputs: int) -> Memory:
    model = cache.job.model
    setup = cache.setup
    layers, embedding = _weight_bytes(model, setup)
    overhead = _compute_bytes(cache, outputs)
    if has_projector(model):
        overhead += _projector_bytes(model, setup) + VISION_ENCODER
    host = PROCESS + cache.prompt_cache_bytes + cache.checkpoint_bytes
    if not model.pooling:
        host += SAMPLER_BYTES * model.shape.vocabulary * setup.concurrency
    if setup.device.kind == "cpu":
        return Memory(layers + embedding, sum(cache.layer_bytes), overhead, host)
    devices = _place(cache)
    fullest = max(devices, key=lambda device: device.weights + device.cache)
    offloaded = layers + sum(cache.layer_bytes) - sum(device.weights + device.cache for device in devices)
    mask = 4 * cache.flags.step_tokens * cache.cells  # is filled on the host
    host += HOST_RUNTIME + embedding + offloaded + mask
    # The fullest device may hold only the output layer. The cache is then another's, within the same total.
    shown = fullest.cache or max(device.cache for device in devices)
    return Memory(fullest.weights + fullest.cache - shown, shown, DEVICE_RUNTIME + overhead, host)


def tensor_split(cache: KvCache) -> tuple[int, ...]:
    """The layers for each device. Left to itself, the engine counts all layers as one size."""
    counts = [device.layers for device in _place(cache)]
    last = max(index for index, count in enumerate(counts) if count)
    counts[last] += prediction_layers(cache.job.model)
    return tuple(counts)


def _place(cache: KvCache) -> list[Placed]:
    first = cache.setup.cpu_layers
    weights = _device_weights(cache.job.model, cache.setup)[first:]
    caches = [*cache.layer_bytes[first:], 0] if cache.flags.offloads_cache else [0] * len(weights)
    if cache.flags.split:
        ends = layer_split.proportional(len(weights), cache.flags.split)
    else:
        ends = layer_split.balanced(list(map(add, weights, caches)), len(cache.setup.devices))
    return [Placed(b - a, sum(weights[a:b]), sum(caches[a:b])) for a, b in pairwise([0, *ends])]


def _device_weights(model: Model, setup: Setup) -> list[int]:
    """The bytes of each layer without the experts that stay on the CPU, and then of the output layer."""
    count = model.shape.layers
    total, _ = _weight_bytes(model, setup)
    output = min(total, _output_bytes(model, setup))
    experts = min(total - output, _expert_bytes(model, setup))
    dense = min(count - 1, int(model.text_config.get("first_k_dense_replace") or 0))
    first_with_experts = max(dense, setup.cpu_expert_layers)  # --n-cpu-moe counts the dense layers too.
    rest = int(total - output - experts) // count
    own_experts = int(experts) // (count - dense)
    return [*(rest + (own_experts if n >= first_with_experts else 0) for n in range(count)), output]


def _compute_bytes(cache: KvCache, outputs: int) -> int:
    shape = cache.job.model.shape
    tokens = cache.flags.step_tokens
    experts = shape.active_experts * (3 * shape.expert_intermediate + shape.hidden)
    step = 4 * tokens * (max(3 * shape.intermediate, experts) + 6 * shape.hidden)
    if not cache.flags.has_flash_attention:
        step = max(step, 4 * tokens * (cache.cells * (shape.heads + 1) + 4 * shape.hidden))
    mask = 2 * tokens * cache.cells
    if cache.setup.device.kind == "cpu":
        return step + mask + cache.widening_bytes
    # Older builds also keep the mask in float32. Several devices work on four steps at once.
    step += 2 * mask * (4 if len(cache.setup.devices) > 1 else 1)
    step += _copied_bytes(cache.job.model, cache.setup)
    # The same buffer holds a step's activations, and then its logits.
    return max(step, 4 * outputs * (shape.vocabulary + shape.hidden)) + mask + cache.widening_bytes


def _copied_bytes(model: Model, setup: Setup) -> int:
    """To read a prompt, the device gets a copy of each matrix of experts that is on the CPU, in turn."""
    if not setup.spills:
        return 0
    return int(WIDEST_MATRIX_SHARE * _expert_bytes(model, setup)) // model.shape.layers


def conversion_cost(job: Job, setup: Setup) -> ConversionCost:
    """The converter's peak. It holds one tensor at a time in float32, and stacks a layer's experts."""
    model = job.model
    weights = model.weights
    largest = max(weights.largest_values, weights.expert_values // (3 * model.shape.layers))
    first_pass = int(weights.parameters * Q8_0 / 8) if has_second_pass(setup) else 0
    disk = first_pass + sum(_weight_bytes(model, setup)) + _projector_bytes(model, setup)
    held = weights.packed_bytes if kept_format(model) is NVFP4 else 0  # It repacks all of those first.
    seconds = CONVERTER_START_SECONDS + weights.stored_bytes / CONVERTED_BYTES_PER_SECOND
    if has_second_pass(setup):
        seconds += weights.parameters / (QUANTIZED_VALUES_PER_SECOND * job.machine.cores)
    return ConversionCost(CONVERTER_PROCESS + 8 * largest + held, disk + GIB // 8, seconds)


def _weight_bytes(model: Model, setup: Setup) -> tuple[int, int]:
    """The bytes of all layers with the output; and of an untied input embedding, kept on the host."""
    weights = model.weights
    table = _table(model)
    if weights.format == "gguf":
        embedding = weights.embedding_bytes if weights.has_output_layer else 0
        return weights.stored_bytes - embedding, embedding
    bits, embedding_bits, output_bits = _bits(model, setup)
    if model.drafts_by:  # Its tables are the model's, or for fewer tokens.
        return int(weights.parameters * bits) // 8, 0
    embedding = int(table * embedding_bits) // 8 if weights.has_output_layer else 0
    if model.task == "rerank" and model.text_config.get("type_vocab_size") == 2:
        embedding += int(table * embedding_bits) // 8  # Each token is there twice.
    values = _values_in_layers(model)
    kept_values, kept_bits = _kept(model)
    kept_values = min(kept_values, values)
    return int(kept_values * kept_bits + (values - kept_values) * bits + table * output_bits) // 8, embedding


def _kept(model: Model) -> tuple[int, float]:
    """The values that stay in the checkpoint's own 4-bit format, and the bits of each."""
    kept = kept_format(model)
    if kept is None:
        return 0, 0
    weights = model.weights
    packed_values = weights.parameters - weights.plain_values
    # Any bytes beyond those of that format are of values in FP8, which are unpacked.
    in_fp8 = (8 * weights.packed_bytes - packed_values * kept.bits) / (8 - kept.bits)
    return packed_values - int(min(max(0, in_fp8), packed_values)), kept.bits


def _expert_bytes(model: Model, setup: Setup) -> int:
    """The experts often have fewer bits than the rest of a layer."""
    weights = model.weights
    if weights.format == "gguf":
        return weights.expert_bytes
    kept_values, kept_bits = _kept(model)
    kept_values = min(kept_values, weights.expert_values)
    return int(kept_values * kept_bits + (weights.expert_values - kept_values) * _bits(model, setup)[0]) // 8


def _output_bytes(model: Model, setup: Setup) -> int:
    weights = model.weights
    if weights.format != "gguf":
        return int(_table(model) * _bits(model, setup)[2]) // 8
    return weights.output_bytes or weights.embedding_bytes


def _table(model: Model) -> int:
    """The values in the embedding, or in the output layer."""
    return min(model.shape.vocabulary * model.shape.hidden, model.weights.parameters // 2)


def _values_in_layers(model: Model) -> int:
    weights = model.weights
    tables = 2 if weights.has_output_layer else 1
    return max(1, weights.parameters - weights.vision_values - tables * _table(model))


def _bits(model: Model, setup: Setup) -> tuple[float, float, float]:
    """The bits for each value of the layers, the input embedding and the output layer."""
    if not setup.quantize:
        return (8.0 * setup.value_bytes,) * 3
    bits, embedding_bits, fallback = BITS[setup.quantize]
    if model.shape.hidden % 256:
        return fallback, fallback, Q8_0
    if (model.shape.expert_intermediate or model.shape.intermediate) % 256:
        bits += (fallback - bits) / 2  # Only the down projections fall back, and those are the widest.
    return bits, embedding_bits, max(embedding_bits, Q6_K)


def _projector_bytes(model: Model, setup: Setup) -> int:
    return model.weights.projector_bytes or setup.value_bytes * model.weights.vision_values
