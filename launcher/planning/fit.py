"""Fits one backend's job into memory, with the smallest compromise that is enough.

In order: more devices; a context as short as is usable; lower precision, as in precision.py; a shorter
context still; experts, and then whole layers, on the CPU. candidate.py adds the last step, the CPU.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.backend import Backend, Change, Job, Memory, Setup, Support
from launcher.errors import StokerError
from launcher.planning.dtype import choose_dtypes
from launcher.planning.plan import PastFailures
from launcher.planning.precision import Compromise, Precision, precisions
from launcher.units import size

LONGEST_DEFAULT_CONTEXT = 32768
USABLE_CONTEXT = 8192
SHORTEST_CONTEXT = 2048
CONTEXT_STEP = 256


class DoesNotFit(StokerError):
    shortfall: tuple[bool, float]  # for ranking: whether it is on the CPU, then needed over free memory


@dataclass(frozen=True)
class Fit:
    setup: Setup
    memory: Memory
    compromise: int
    changes: tuple[Change, ...]


class Fitter:
    def __init__(self, backend: Backend, job: Job, support: Support, past_failures: PastFailures) -> None:
        self._backend, self._job, self._support, self._settings = backend, job, support, job.settings
        self._dtypes, self._why_dtype = choose_dtypes(job, support, past_failures)
        self._counts = self._device_counts()
        self._default_context = min(job.model.shape.context, LONGEST_DEFAULT_CONTEXT)
        known_limit = past_failures.longest_context.get(backend.name, self._default_context)
        self._most_memory = past_failures.most_memory.get(backend.name, math.inf)
        self._longest = self._settings.context or min(self._default_context, known_limit)
        self._usable = self._settings.context or min(USABLE_CONTEXT, self._longest)
        self._shortest = self._settings.context or min(SHORTEST_CONTEXT, self._longest)

    def fit(self) -> Fit:
        steps = precisions(self._job, self._support, self._dtypes)
        for step in steps:
            setups = [self._setup(count, step) for count in self._counts]
            if whole := next(filter(self._fits, setups), None):
                return self._result(whole, step.compromise)
            if shortened := self._shorten(setups, self._usable):
                return self._result(shortened, max(step.compromise, Compromise.SHORTER_CONTEXT))
        # Now at the lowest precision, which leaves the most room.
        if shortened := self._shorten(setups, self._shortest):
            return self._result(shortened, max(step.compromise, Compromise.SHORT_CONTEXT))
        smallest = replace(setups[-1], context=self._shortest)
        if spilled := self._spill(replace(smallest, context=self._usable)) or self._spill(smallest):
            return self._result(
                spilled, Compromise.SPILLED if spilled.cpu_layers else Compromise.EXPERTS_ON_THE_CPU
            )
        if self._settings.force:
            return self._result(smallest, Compromise.SPILLED)
        raise self._refusal(smallest)

    def _device_counts(self) -> list[int]:
        shape, devices = self._job.model.shape, self._job.devices
        most = 1 if devices[0].partition else min(len(devices), self._support.most_devices or len(devices))
        counts = [count for count in range(1, most + 1) if shape.splits_over(count)]
        if self._settings.devices is None and self._settings.nodes == 1:
            return counts
        if self._settings.devices is None:
            return counts[-1:]
        if len(devices) > most:
            message = f"{self._job.engine} can use only {most} of these devices."
            raise StokerError("parallel-indivisible", message, "Give fewer --devices.")
        if self._support.splits_heads and len(devices) not in counts:
            heads = f"{shape.heads} heads ({shape.kv_heads} for keys)"
            message = f"The model's {heads} do not divide among {len(devices)} devices."
            raise StokerError(
                "parallel-indivisible", message, f"Give --devices {' or '.join(map(str, counts))} of them."
            )
        return [len(devices)]

    def _setup(self, count: int, step: Precision) -> Setup:
        devices, nodes = self._job.devices[:count], self._settings.nodes
        setup = Setup(devices, step.dtype, self._longest, step.quantize, nodes, cache_bits=step.cache_bits)
        return replace(
            setup, concurrency=self._settings.concurrency, cache_size=self._settings.cache_tokens or 0
        )

    def _shorten(self, setups: list[Setup], least: int) -> Setup | None:
        """The longest context that fits, on as many devices as help."""
        contexts = (*range(self._longest // CONTEXT_STEP * CONTEXT_STEP, least, -CONTEXT_STEP), least)
        for setup in reversed(setups):
            shrinking = [replace(setup, context=context) for context in contexts]
            if (position := bisect_left(shrinking, True, key=self._fits)) < len(shrinking):
                return shrinking[position]
        return None

    def _spill(self, setup: Setup) -> Setup | None:
        """Experts go first: each token uses only a few of them, so the CPU has little to read."""
        if not self._support.spills or self._settings.strict or setup.device.kind in ("cpu", "mps"):
            return None
        layers, has_experts = self._job.model.shape.layers, self._job.model.weights.expert_values > 0
        most = layers if has_experts and self._support.spills_experts else 0
        spills = [replace(setup, cpu_expert_layers=count) for count in range(1, most + 1)]
        spills += [replace(setup, cpu_expert_layers=most, cpu_layers=count) for count in range(1, layers)]
        return next(filter(self._fits, spills), None)

    def _memory(self, setup: Setup) -> Memory:
        return self._backend.memory(self._job, self._support, setup)

    def _fits(self, setup: Setup) -> bool:
        memory = self._memory(setup)
        host_has_room = _on_host(setup, memory) <= self._job.machine.memory_free
        return host_has_room and memory.total <= min(_free(setup), self._most_memory)

    def _result(self, setup: Setup, compromise: int) -> Fit:
        return Fit(setup, self._memory(setup), compromise, tuple(self._changes(setup)))

    def _changes(self, setup: Setup) -> Iterator[Change]:
        def too_large(instead: Setup, how: str) -> str:
            memory, free = self._memory(instead), _free(instead)
            needed = memory.total
            if needed <= free:
                needed, free = _on_host(instead, memory), self._job.machine.memory_free
            if needed <= free:
                return "the engine ran out of memory"
            return f"{how} it needs {size(needed)}, and {size(free)} is free"

        model, settings, stored = self._job.model, self._settings, self._job.model.weights.quantization
        first = self._setup(self._counts[0], Precision(Compromise.NONE, self._dtypes[0], None, 16))
        usable = replace(setup, context=self._usable, cpu_layers=0, cpu_expert_layers=0)
        if setup.dtype != model.weights.dtype:
            if setup.dtype == first.dtype:
                why = self._why_dtype
            elif setup.quantize:
                why = "what is not quantised needs only 16 bits"
            else:
                why = too_large(replace(usable, dtype="float32"), "in float32")
            yield Change("dtype", model.weights.dtype, setup.dtype, why)
        if len(setup.devices) > len(first.devices):
            yield Change("devices", len(first.devices), len(setup.devices), too_large(first, "on one device"))
        if setup.context < self._default_context and not settings.context:
            why = too_large(replace(setup, context=self._longest), f"at {self._longest} tokens")
            yield Change("context", self._default_context, setup.context, why)
        if setup.quantize:
            why = too_large(replace(usable, quantize=None), f"at 16 bits and {self._usable} tokens")
            why = "requantised in a copy, since no engine can run it here as it is" if stored else why
            why = "--quantize asks for it" if settings.quantize else why
            yield Change("quantization", stored.label if stored else None, setup.quantize, why)
        if setup.cache_bits == 8:
            why = too_large(replace(usable, cache_bits=16), f"at 16 bits and {self._usable} tokens")
            yield Change("cache", "16bit", "8bit", "--cache-bits asks for it" if settings.cache_bits else why)
        if not setup.spills:
            return
        why = too_large(replace(usable, context=setup.context), "on the device alone")
        if setup.cpu_expert_layers:
            yield Change("layers with experts on the CPU", 0, setup.cpu_expert_layers, why)
        if setup.cpu_layers:
            yield Change("layers on the CPU", 0, setup.cpu_layers, why)

    def _refusal(self, smallest: Setup) -> DoesNotFit:
        memory, stored = self._memory(smallest), self._job.model.weights.quantization
        on_cpu = smallest.device.kind == "cpu"
        if memory.total <= _free(smallest):
            cause = "host-out-of-memory"
            needed, free = _on_host(smallest, memory), self._job.machine.memory_free
            detail = f"of main memory to load, and {size(free)} is free"
        else:
            cause, needed, free = "out-of-memory", memory.total, _free(smallest)
            label = stored.label if stored and not self._support.dequantize else smallest.dtype
            each = f"on each of {smallest.shares} devices " if smallest.shares > 1 else ""
            place = "in main memory" if on_cpu else f"on the {smallest.device.name}"
            detail = (
                f"{each}({size(memory.weights)} of {smallest.quantize or label} weights, a cache of "
                f"{smallest.context} tokens), and {size(free)} is free {place}"
            )
        fix = "Use a smaller or quantised model, or free some memory."
        error = DoesNotFit(cause, f"{self._job.engine} needs {size(needed)} {detail}.", fix)
        error.shortfall = (on_cpu, needed / max(free, 1))
        return error


def _on_host(setup: Setup, memory: Memory) -> int:
    """Main memory besides the device's. An integrated GPU takes its share from the same pool."""
    if setup.device.kind == "cpu":
        return 0
    return memory.host + (memory.total if setup.device.integrated else 0)


def _free(setup: Setup) -> int:
    return min(device.memory_free for device in setup.devices)
