"""Predicted against measured memory on the CPU, with the cache filled to the planned size."""

import random
import sys

import psutil
from harness import commands, note, peak_bytes, post_all, publish, smollm, table

# Size, quantisation and context. Reading a long prompt takes minutes on a small CPU.
CASES = {
    "transformers": [("135M", "none", 8192), ("360M", "none", 4096), ("1.7B", "none", 2048)],
    "llamacpp": [("360M", bits, 2048) for bits in ("none", "8bit", "4bit")],
}


def measure(backend, size, quantize, context):
    dtype = ["--dtype", "float16"] if backend == "llamacpp" else []
    with commands.Server(
        smollm(size),
        "--backend",
        backend,
        "--quantize",
        quantize,
        "--context",
        context,
        "--cache-tokens",
        context,
        *dtype,
    ) as server:
        url, dice = f"{server.url}/v1/completions", random.Random(0)
        post_all(url, [{"prompt": f"{n} bottles", "max_tokens": 8} for n in range(8)])
        filling = [dice.randrange(100, 40_000) for _ in range(context - 16)]
        post_all(url, [{"prompt": filling, "max_tokens": 8, "ignore_eos": True}])
        predicted, peak = (
            server.plan["memory"]["total"],
            peak_bytes(psutil.Process(server.ready["engine_pid"])),
        )
        precision = server.plan["quantization"] or server.plan["dtype"]
    excess = predicted / peak - 1
    return [
        f"SmolLM2-{size}",
        precision,
        context,
        predicted >> 20,
        peak >> 20,
        f"{excess:+.0%}" + ("" if 0 <= excess <= 0.25 else " **missed**"),
    ]


for backend in [name for name in CASES if name in sys.argv] or CASES:
    rows = []
    for case in CASES[backend]:
        rows.append(measure(backend, *case))
        note(rows[-1])
    publish(
        f"memory {backend}",
        table(["Model", "Weights", "Context", "Predicted, MiB", "Peak, MiB", "Excess (0 to 25%)"], *rows),
    )
