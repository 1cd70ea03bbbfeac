"""The flags that decide vLLM's memory and split: ours from the plan, and the user's read into it."""

from launcher.backend import GIB, Job, Memory, Setup, Support, options

from .. import common

RUNTIME = 5 * GIB // 4  # the CUDA context, captured graphs and kernel workspaces; an estimate
STEP_TOKENS = 2048
SPARE_TOKENS = 256  # it keeps a block for itself, and rounds each request up to whole blocks


def serving_memory(job: Job, support: Support, setup: Setup) -> Memory:
    model = job.model
    cache = setup.tensor_parallel_cache_bytes(model) * (setup.context + SPARE_TOKENS) // setup.context
    cache += GIB if model.shape.hybrid else 0  # Recurrent states share the cache's memory.
    overhead = RUNTIME + common.activation_bytes(model, setup, STEP_TOKENS)
    host = (1 + 3 * len(setup.devices)) * GIB
    return Memory(setup.weight_bytes(model, support.dequantize), cache, overhead, host)


def sizing_options(job: Job, setup: Setup, memory: Memory) -> tuple[str, ...]:
    share = min(min(memory.total, device.memory_free) / device.memory_total for device in setup.devices)
    return options(
        dtype=setup.dtype,
        max_model_len=setup.context,
        max_num_seqs=setup.concurrency,
        max_num_batched_tokens=None if job.model.vision else max(STEP_TOKENS, setup.concurrency),
        kv_cache_memory_bytes=memory.kv_cache,
        gpu_memory_utilization=f"{max(0.01, share - 0.03):.2f}",
        tensor_parallel_size=len(setup.devices),
        pipeline_parallel_size=setup.nodes if setup.nodes > 1 else None,
    )
