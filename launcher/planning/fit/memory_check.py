"""Whether a setup fits in memory, and why not. Earlier starts correct the engine's own estimate."""

import math
from dataclasses import dataclass, field, replace

from launcher.backend import Backend, Device, Job, Memory, Overrides, Setup, Support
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
    margin_part: float = 1  # the part of `Machine.margin` that stays free: see margin.py
    set_aside: int = 0  # bytes of each device that the setup must leave to others, besides the margin
    # Checks that differ only in the two fields above share these: each margin tries the same setups.
    estimates: dict[Setup, Memory] = field(default_factory=dict, repr=False, compare=False)

    def memory(self, setup: Setup) -> Memory:
        memory = self.estimates.get(setup)
        if memory is None:
            memory = self.backend.memory(self.job, self.support, setup)
            memory = replace(memory, overhead=memory.overhead + self.calibration.unpredicted_bytes)
            self.estimates[setup] = memory
        return memory

    def fits(self, setup: Setup, spare: int = 0) -> bool:
        """Whether the setup leaves the margin free, and also `spare` bytes if that is more."""
        memory = self.memory(setup)
        if self.set_aside:
            memory = replace(memory, overhead=memory.overhead + self.set_aside)
        host_holds = on_host(setup, memory) <= self.host_room(setup, spare)
        return host_holds and self._device_holds(setup, memory, spare)

    def fits_device(self, setup: Setup) -> bool:
        return self._device_holds(setup, self.memory(setup), spare=0)

    def _device_holds(self, setup: Setup, memory: Memory, spare: int) -> bool:
        room = min(self.room(setup, spare), self.calibration.most_memory or math.inf)
        return memory.total <= room and memory.kv_cache <= (self.overrides.cache_bytes or math.inf)

    def margin_on(self, device: Device) -> int:
        """The bytes that fitting leaves free. A server's card has no desktop to leave them for."""
        if device.is_for_data_centres or self.overrides.memory_share:
            return 0
        return int(self.margin_part * self.job.machine.margin(device))

    def free(self, setup: Setup) -> int:
        """What the engine can get of each device, within --max-memory and its own arguments."""
        share = self.overrides.memory_share
        allowed = [int(share * device.memory_total) for device in setup.devices] if share else []
        return min([*map(self._usable, setup.devices), *allowed])

    def _usable(self, device: Device) -> int:
        is_at_limit = device.memory_free == self.job.settings.max_memory
        free = device.memory_unused if is_at_limit else device.memory_free
        return max(0, min(device.memory_free, free - self.support.unusable_bytes))

    def room(self, setup: Setup, spare: int = 0) -> int:
        """What the setup may take of each device. Memory that it cannot get counts towards the margin."""
        beside_margin = (d.memory_unused - max(spare, self.margin_on(d)) for d in setup.devices)
        return max(0, min(self.free(setup), *beside_margin))

    def host_room(self, setup: Setup, spare: int = 0) -> int:
        """What the setup may take of main memory. That has a margin too, where it holds weights."""
        host = self.job.machine.host
        kept = 0
        if setup.device.integrated:
            kept = max(spare, self.margin_on(setup.device))
        elif setup.spills:
            kept = min(self.margin_on(setup.device), self.margin_on(host))
        return max(0, min(host.memory_free, host.memory_unused - kept))

    def left_free(self, setup: Setup) -> int:
        """What stays free for other programs, on the fullest device or in main memory."""
        memory = self.memory(setup)
        on_devices = min(device.memory_unused for device in setup.devices) - memory.total
        in_main_memory = self.job.machine.host.memory_unused - on_host(setup, memory)
        if setup.device.integrated:
            return in_main_memory
        return min(on_devices, in_main_memory) if setup.spills else on_devices


def on_host(setup: Setup, memory: Memory) -> int:
    """Main memory besides the device's. An integrated GPU takes its share from the same pool."""
    if setup.device.kind == "cpu":
        return 0
    return memory.host + (memory.total if setup.device.integrated else 0)


def why_too_large(check: MemoryCheck, setup: Setup, how: str) -> str:
    """Why a better setup was passed over. `how` describes that setup, as in "on one device"."""
    memory = check.memory(setup)
    host = check.job.machine.host
    pools = [
        (setup.device, memory.total, check.free(setup), check.room(setup)),
        (host, on_host(setup, memory), host.memory_free, check.host_room(setup)),
    ]
    for device, needed, free, room in pools:
        if needed > free:
            return f"{how} it needs {size(needed)}, and {_describe_free(check, device, free)}"
        if needed > room:
            return f"{how} it needs {size(needed)}, and the margin for other programs leaves {size(room)}"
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
        available = _describe_free(check, smallest.device, free)
        detail = f"{_describe_need(check, smallest, memory)}, and {available} {place}"
    elif on_host(smallest, memory) > check.job.machine.memory_free:
        cause = "host-out-of-memory"
        needed = on_host(smallest, memory)
        free = check.job.machine.memory_free
        detail = f"of main memory to load, and {_describe_free(check, check.job.machine.host, free)}"
    else:
        free = check.calibration.most_memory
        detail = "by its estimate, and an earlier start like this one ran out of memory"
        fix += " --force tries it again."
    error = DoesNotFit(cause, f"{check.job.engine} needs {size(needed)} {detail}.", fix)
    error.shortfall = (smallest.device.kind == "cpu", needed / max(free, 1))
    return error


def _describe_free(check: MemoryCheck, device: Device, free: int) -> str:
    limit = check.job.settings.max_memory
    if limit and device.memory_withheld and limit < device.memory_unused:
        return f"--max-memory {limit} leaves it {size(free)}"
    return f"{size(free)} is free"


def _describe_need(check: MemoryCheck, setup: Setup, memory: Memory) -> str:
    stored = check.job.model.weights.quantization
    label = stored.label if stored and not check.support.dequantize else setup.dtype
    weights = f"{size(memory.weights)} of {setup.quantize or label} weights"
    if "draft" in setup.speculation.methods:
        weights += " with the draft's"
    each = f"on each of {setup.shares} devices " if setup.shares > 1 else ""
    holder = "an input" if check.job.model.pooling else "a cache"
    return f"{each}({weights}, {holder} of {setup.cache_tokens} tokens)"
