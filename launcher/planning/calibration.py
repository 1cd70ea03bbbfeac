"""What earlier starts of one model on one engine showed about memory."""

from dataclasses import dataclass, replace

from launcher.hardware.machine import Device, Machine

SAME_FREE_MEMORY = 1.25  # With more free than this, what ran out before may fit.


@dataclass(frozen=True)
class Calibration:
    """Corrections to the memory estimate, in bytes on each device. Zero where nothing is known."""

    measured: int = 0  # by the last start that succeeded
    estimate: int = 0  # for that start
    unpredicted_bytes: int = 0  # what later estimates add
    most_memory: int = 0  # the largest estimate that is worth trying, after a start ran out
    longest_context: int = 0  # in tokens, likewise
    free_then: int = 0  # what was free when it ran out
    host_free_then: int = 0  # likewise, if it was main memory that ran out beside an accelerator
    conditions: str = ""  # a digest of all else that it depends on; the first records have none

    @property
    def changes_plans(self) -> bool:
        return bool(self.unpredicted_bytes or self.most_memory or self.longest_context)

    def under(self, conditions: str) -> "Calibration":
        """This calibration, or an empty one if it was made under other conditions."""
        known = self if self.conditions in ("", conditions) else Calibration()
        return replace(known, conditions=conditions)

    def on(self, device: Device, machine: Machine) -> "Calibration":
        """This calibration, without its limits if much more memory is free now."""
        has_more = device.memory_free > self.free_then * SAME_FREE_MEMORY
        host_has_more = 0 < self.host_free_then * SAME_FREE_MEMORY < machine.memory_free
        if has_more or host_has_more:
            return replace(self, most_memory=0, longest_context=0)
        return self

    def limited_by(self, other: "Calibration") -> "Calibration":
        """This calibration, with the stricter one of each limit."""
        if not (other.most_memory or other.longest_context):
            return self
        return replace(
            self,
            most_memory=min(filter(None, (self.most_memory, other.most_memory)), default=0),
            longest_context=min(filter(None, (self.longest_context, other.longest_context)), default=0),
            free_then=other.free_then,
            host_free_then=other.host_free_then,
        )
