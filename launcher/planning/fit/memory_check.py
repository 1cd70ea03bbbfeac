"""Whether a setup fits: the engine's own estimate, corrected by earlier starts, against what is free."""

import math
from dataclasses import dataclass, replace

from launcher.backend import Backend, Job, Memory, Overrides, Setup, Support
from launcher.planning.past_starts import Lesson


@dataclass(frozen=True)
class MemoryCheck:
    backend: Backend
    job: Job
    support: Support
    overrides: Overrides
    lesson: Lesson

    def memory(self, setup: Setup) -> Memory:
        memory = self.backend.memory(self.job, self.support, setup)
        return replace(memory, overhead=memory.overhead + self.lesson.unpredicted_bytes)

    def fits(self, setup: Setup, margin: int = 0) -> bool:
        """The margin stays free on each device, and in main memory if the device shares that."""
        memory = self.memory(setup)
        host_free = self.job.machine.memory_free - (margin if setup.device.integrated else 0)
        return on_host(setup, memory) <= host_free and self._device_holds(setup, memory, margin)

    def fits_device(self, setup: Setup) -> bool:
        return self._device_holds(setup, self.memory(setup), margin=0)

    def _device_holds(self, setup: Setup, memory: Memory, margin: int) -> bool:
        room = min(self.free(setup) - margin, self.lesson.most_memory or math.inf)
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
