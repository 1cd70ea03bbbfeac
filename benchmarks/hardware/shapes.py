"""Which real models' shapes suit a machine."""

import runpy
from pathlib import Path

import copying

REAL = runpy.run_path(str(Path(__file__).parents[2] / "tests/support/real_shapes.py"))["REAL_SHAPES"]
CONFIGS = copying.CONFIGS | REAL
# Each kind from small to large, with billions of parameters.
KINDS = {
    "dense": {"SmolLM2-135M": 0.14, "Llama-3.2-1B": 1.24, "Llama-3.1-8B": 8.03},
    "sliding": {"gemma-3-270m": 0.27, "gemma-3-1b": 1.0, "gemma-3-4b": 3.88},
    "mixture": {"granite-3.1-1b-a400m": 1.33, "OLMoE-1B-7B": 6.92},
    "hybrid": {"Qwen3.5-0.8B": 0.75, "Qwen3.5-4B": 4.21},
}
SHARE_FOR_WEIGHTS = 0.7  # of the free memory; the rest is for the cache and the engine


def choose(machine, most_free=None):
    """For each kind the largest that fits, or None. A CPU gets the smallest, since it is slow to fill a cache."""
    on_device = max((device.memory_free for device in machine.accelerators), default=machine.memory_free)
    # The weights may have to be made in main memory, and the disk holds them and a converted copy.
    limits = [on_device, machine.memory_free, most_free, machine.disk_free and machine.disk_free / 2]
    room = SHARE_FOR_WEIGHTS * min(limit for limit in limits if limit is not None)
    chosen = {}
    for kind, sizes in KINDS.items():
        fitting = [name for name, billions in sizes.items() if 2e9 * billions <= room]
        chosen[kind] = fitting[-1 if machine.accelerators else 0] if fitting else None
    return chosen
