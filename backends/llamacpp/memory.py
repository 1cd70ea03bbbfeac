"""How much memory llama.cpp takes, to serve and to convert."""

from launcher.backend import GIB, MIB, ConversionCost, Job, Memory, Model, Setup

from .convert import has_projector, has_second_pass

PROCESS = 60 * MIB
DEVICE_RUNTIME = 600 * MIB  # measured with CUDA
HOST_RUNTIME = 512 * MIB
VISION_ENCODER = 384 * MIB  # an estimate
CONVERTER_PROCESS = 700 * MIB
STEP_TOKENS = 512
Q8_0, Q6_K = 8.5, 6.5625  # bits for each value
# Bits in the layers, and in the input embedding. K-quants need rows that are a multiple of 256; the third
# figure is for the wider types that other rows fall back to.
BITS = {
    "8bit": (Q8_0, Q8_0, Q8_0),
    "6bit": (6.6, Q6_K, Q8_0),
    "5bit": (5.72, 5.5, 6.6),
    "4bit": (4.87, 4.5, 6.1),
}


def serving_memory(job: Job, setup: Setup) -> Memory:
    model, shape = job.model, job.model.shape
    layers, embedding = _weight_bytes(model, setup)
    cache = int(shape.kv_bytes_per_token * setup.context * (Q8_0 / 16 if setup.cache_bits == 8 else 1))
    step = STEP_TOKENS * 4 * (3 * shape.intermediate + 6 * shape.hidden)
    attention = 2 * STEP_TOKENS * setup.context  # the mask
    if setup.cache_bits == 8:  # A layer's keys and values are widened to read a prompt.
        attention += 4 * shape.kv_heads * shape.head_size * setup.context
    projector = _projector_bytes(model, setup) + VISION_ENCODER if has_projector(model) else 0
    host = PROCESS + 24 * shape.vocabulary * job.settings.concurrency + prompt_cache(job, setup)
    if setup.device.kind == "cpu":
        return Memory(layers + embedding, cache, host + step + attention + projector)
    whole_layers = setup.cpu_layers / shape.layers
    dense = int(model.text_config.get("first_k_dense_replace") or 0)  # --n-cpu-moe counts these too.
    only_experts = max(0, setup.cpu_expert_layers - max(dense, setup.cpu_layers)) / max(
        1, shape.layers - dense
    )
    experts = only_experts * model.weights.expert_values / (_values_in_layers(model) + _table(model))
    spilled_weights, spilled_cache = int(layers * (whole_layers + experts)), int(cache * whole_layers)
    # The same buffer holds a step's activations, and then its logits.
    compute = max(step, 4 * STEP_TOKENS * (shape.vocabulary + shape.hidden)) + attention
    return Memory(
        (layers - spilled_weights) // setup.shares,
        (cache - spilled_cache) // setup.shares,
        DEVICE_RUNTIME + compute + projector,
        host=host + HOST_RUNTIME + embedding + spilled_weights + spilled_cache,
    )


def prompt_cache(job: Job, setup: Setup) -> int:
    """Main memory for the prompts of earlier requests. Its own default is 8 GiB, whatever the limit."""
    return min(job.model.shape.kv_bytes_per_token * setup.context // 4, job.machine.memory_total // 16)


def conversion_cost(job: Job, setup: Setup) -> ConversionCost:
    """The converter works on one tensor at a time, in float32, and stacks each layer's experts into one."""
    model, weights = job.model, job.model.weights
    largest = max(weights.largest_values, weights.expert_values // (3 * model.shape.layers))
    first_pass = int(weights.parameters * Q8_0 / 8) if has_second_pass(setup) else 0
    disk = first_pass + sum(_weight_bytes(model, setup)) + _projector_bytes(model, setup)
    return ConversionCost(CONVERTER_PROCESS + 8 * largest, disk + GIB // 8)


def _weight_bytes(model: Model, setup: Setup) -> tuple[int, int]:
    """The layers with the output layer; and an input embedding of its own, which stays on the host."""
    weights, table = model.weights, _table(model)
    if weights.format == "gguf":
        embedding = weights.embedding_bytes if weights.has_output_layer else 0
        return weights.stored_bytes - embedding, embedding
    bits, embedding_bits, output_bits = _bits(model, setup)
    embedding = int(table * embedding_bits) // 8 if weights.has_output_layer else 0
    return int(_values_in_layers(model) * bits + table * output_bits) // 8, embedding


def _table(model: Model) -> int:
    """The values in the embedding, or in the output layer."""
    return min(model.shape.vocabulary * model.shape.hidden, model.weights.parameters // 2)


def _values_in_layers(model: Model) -> int:
    weights = model.weights
    tables = 2 if weights.has_output_layer else 1
    return max(1, weights.parameters - weights.vision_values - tables * _table(model))


def _bits(model: Model, setup: Setup) -> tuple[float, float, float]:
    """For each value of the layers, the input embedding and the output layer."""
    if not setup.quantize:
        return (8.0 * setup.value_bytes,) * 3
    bits, embedding_bits, fallback = BITS[setup.quantize]
    if model.shape.hidden % 256:
        return fallback, fallback, Q8_0
    if int(model.text_config.get("moe_intermediate_size") or model.shape.intermediate) % 256:
        bits += (fallback - bits) / 2  # Only the down projections fall back, and those are the widest.
    return bits, embedding_bits, max(embedding_bits, Q6_K)


def _projector_bytes(model: Model, setup: Setup) -> int:
    return model.weights.projector_bytes or setup.value_bytes * model.weights.vision_values
