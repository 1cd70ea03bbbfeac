"""A build of vLLM for the CPU. Stoker installs none, so it runs only if --engine-python names one."""

import math

from launcher.backend import GIB, Job, Memory, Version


def is_named(job: Job) -> bool:
    """Whether --engine-python names a CPU build, which has a version such as 0.32.0+cpu."""
    named = job.named_environment
    return named is not None and "cpu" in named.packages.get("vllm", "")


def variables(job: Job, version: Version, memory: Memory) -> dict[str, str]:
    env = {
        # Unbound threads follow OMP_NUM_THREADS, and so the cgroup's quota.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # A separate worker is there only to bind threads, and would import everything once more.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    # Even when eager, the first request for logprobs would wait for a C++ build.
    if not job.arguments.has("--no-enforce-eager"):
        env["TORCH_COMPILE_DISABLE"] = "1"
    # Older builds ignore --kv-cache-memory-bytes, and would take half of the machine's memory.
    if version < (0, 32):
        env["VLLM_CPU_KVCACHE_SPACE"] = str(math.ceil(memory.kv_cache / GIB) or 1)
    return env
