"""Whether a setup fits in memory, and why not. Earlier starts correct the engine's own estimate."""

import math
from dataclasses import dataclass, replace

from launcher.backend import Backend, Job, Memory, Overrides, Setup, Support
from launcher.errors import StokerError
from launcher.planning.calibration import Calibration
from launcher.units import size


class DoesNotFit(StokerError):
    shortfall: tuple[bool, float]  # for ranking: whether it is on the CPU, then needed over free memory


@dataclass(frozen=True)
class MemoryCheck:
    backend: Backend
    job: Job
    support: Support
    overrides: Overrides
    calibration: Calibration

    def memory(self, setup: Setup) -> Memory:
        memory = self.backend.memory(self.job, self.support, setup)
        return replace(memory, overhead=memory.overhead + self.calibration.unpredicted_bytes)

    def fits(self, setup: Setup, margin: int = 0) -> bool:
        """The margin stays free on each device, and in main memory if the device shares that."""
        memory = self.memory(setup)
        host_free = self.job.machine.memory_free - (margin if setup.device.integrated else 0)
        return on_host(setup, memory) <= host_free and self._device_holds(setup, memory, margin)

    def fits_device(self, setup: Setup) -> bool:
        return self._device_holds(setup, self.memory(setup), margin=0)

    def _device_holds(self, setup: Setup, memory: Memory, margin: int) -> bool:
        room = min(self.free(setup) - margin, self.calibration.most_memory or math.inf)
        return memory.total <= room and memory.kv_cache <= (self.overrides.cache_bytes or math.inf)

    def free(self, setup: Setup) -> int:
        share = self.overrides.memory_share
        allowed = [int(share * device.memory_total) for device in setup.devices] if share else []
        free = min(device.memory_free for device in setup.devices) - self.support.unusable_bytes
        return min([max(0, free), *allowed])


def on_host(setup: Setup, memory: Memory) -> int:
    """Main memory besides the device's. An integrated GPU takes its share from the same pool."""
    if setup.device.kind == "cpu":
        return 0
    return memory.host + (memory.total if setup.device.integrated else 0)


def why_too_large(check: MemoryCheck, setup: Setup, how: str) -> str:
    """Why a better setup was passed over. `how` describes that setup, as in "on one device"."""
    memory = check.memory(setup)
    pools = [(memory.total, check.free(setup)), (on_host(setup, memory), check.job.machine.memory_free)]
    for needed, free in pools:
        if needed > free:
            return f"{how} it needs {size(needed)}, and {size(free)} is free"
    if check.calibration.most_memory:
        return "an earlier start needed more memory than planned"
    return "the arguments after `--` limit its memory"


def does_not_fit(check: MemoryCheck, smallest: Setup) -> DoesNotFit:
    """The refusal for a job of which even the smallest setup is too large."""
    memory = check.memory(smallest)
    cause = "out-of-memory"
    fix = "Use a smaller or quantised model, or free some memory."
    needed = memory.total
    free = check.free(smallest)
    if check.overrides.cache_bytes and memory.kv_cache > check.overrides.cache_bytes:
        needed = memory.kv_cache
        free = check.overrides.cache_bytes
        detail = f"of cache for {smallest.context} tokens, and the arguments after `--` allow {size(free)}"
        fix = "Give the engine a larger cache, or leave that to the plan."
    elif needed > free:
        place = "in main memory" if smallest.device.kind == "cpu" else f"on the {smallest.device.name}"
        detail = f"{_describe_need(check, smallest, memory)}, and {size(free)} is free {place}"
    elif on_host(smallest, memory) > check.job.machine.memory_free:
        cause = "host-out-of-memory"
        needed = on_host(smallest, memory)
        free = check.job.machine.memory_free
        detail = f"of main memory to load, and {size(free)} is free"
    else:
        free = check.calibration.most_memory
        detail = "by its estimate, and an earlier start like this one ran out of memory"
        fix += " --force tries it again."
    error = DoesNotFit(cause, f"{check.job.engine} needs {size(needed)} {detail}.", fix)
    error.shortfall = (smallest.device.kind == "cpu", needed / max(free, 1))
    return error


def _describe_need(check: MemoryCheck, setup: Setup, memory: Memory) -> str:
    stored = check.job.model.weights.quantization
    label = stored.label if stored and not check.support.dequantize else setup.dtype
    weights = f"{size(memory.weights)} of {setup.quantize or label} weights"
    if "draft" in setup.speculation.methods:
        weights += " with the draft's"
    each = f"on each of {setup.shares} devices " if setup.shares > 1 else ""
    holder = "an input" if check.job.model.pooling else "a cache"
    return f"{each}({weights}, {holder} of {setup.cache_tokens} tokens)"
