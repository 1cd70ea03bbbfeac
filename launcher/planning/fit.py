"""Fits one backend's job into memory, with the smallest compromise that is enough.

In order: more devices, a shorter context, 16 bits for float32, 8-bit and then 4-bit weights, and layers on
the CPU. candidate.py adds the last step, the CPU alone.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from launcher.backend import Backend, Change, Job, Memory, Setup, Support
from launcher.errors import StokerError
from launcher.planning.dtype import choose_dtypes
from launcher.planning.plan import PastFailures
from launcher.settings import Dtype
from launcher.units import size

LONGEST_DEFAULT_CONTEXT = 32768
SHORTEST_CONTEXT = 2048
CONTEXT_STEP = 256


class Compromise(IntEnum):
    NONE = 0
    SHORTER_CONTEXT = 1
    DEQUANTIZED = 2  # 4-bit weights that take the memory of 16
    HALF_PRECISION = 3
    EIGHT_BITS = 4
    FOUR_BITS = 5
    SPILLED = 6
    ON_THE_CPU = 10  # added to the others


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
        self._longest = self._settings.context or min(self._default_context, known_limit)
        self._shortest = self._settings.context or min(SHORTEST_CONTEXT, self._longest)

    def fit(self) -> Fit:
        precisions = list(self._precisions())
        for compromise, dtype, quantize in precisions:
            setups = [self._setup(count, dtype, quantize) for count in self._counts]
            if whole := next(filter(self._fits, setups), None):
                return self._result(whole, compromise)
            for setup in reversed(setups):
                if shortened := self._shorten(setup):
                    return self._result(shortened, max(compromise, Compromise.SHORTER_CONTEXT))
        smallest = replace(self._setup(self._counts[-1], *precisions[-1][1:]), context=self._shortest)
        if spilled := self._spill(smallest):
            return self._result(spilled, Compromise.SPILLED)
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

    def _precisions(self) -> Iterator[tuple[Compromise, Dtype, str | None]]:
        asked, stored = self._settings.quantize, self._job.model.weights.quantization
        offered = self._support.quantizes
        if asked in ("8bit", "4bit") and (objection := self._objection_to_quantizing(asked)):
            raise StokerError("quantization-unsupported", objection, "Leave out --quantize.")
        if asked in ("8bit", "4bit") and not stored:
            yield Compromise.NONE, self._dtypes[-1], asked
            return
        yield Compromise.NONE, self._dtypes[0], None
        if self._settings.strict:
            return
        if len(self._dtypes) > 1:
            yield Compromise.HALF_PRECISION, self._dtypes[1], None
        if not stored and asked is None and self._settings.dtype is None:
            steps = {"8bit": Compromise.EIGHT_BITS, "4bit": Compromise.FOUR_BITS}
            yield from (
                (compromise, self._dtypes[-1], bits) for bits, compromise in steps.items() if bits in offered
            )

    def _objection_to_quantizing(self, asked: str) -> str | None:
        engine, stored, offered = (
            self._job.engine,
            self._job.model.weights.quantization,
            self._support.quantizes,
        )
        if stored and asked != f"{stored.bits}bit":
            return f"{engine} does not support --quantize {asked} for a {stored.label} checkpoint."
        if stored:
            return f"{engine} needs these weights at 16 bits." if self._support.dequantize else None
        if not offered:
            return f"{engine} does not support --quantize for this model on the {self._job.device.name}."
        return None if asked in offered else f"{engine} supports only --quantize {' or '.join(offered)}."

    def _setup(self, count: int, dtype: Dtype, quantize: str | None) -> Setup:
        return Setup(self._job.devices[:count], dtype, self._longest, quantize, self._settings.nodes)

    def _shorten(self, setup: Setup) -> Setup | None:
        multiples = range(self._longest // CONTEXT_STEP * CONTEXT_STEP, self._shortest, -CONTEXT_STEP)
        return self._first_that_fits(
            [replace(setup, context=context) for context in (*multiples, self._shortest)]
        )

    def _spill(self, setup: Setup) -> Setup | None:
        if not self._support.spills or self._settings.strict or setup.device.kind in ("cpu", "mps"):
            return None
        spills = (replace(setup, cpu_layers=layers) for layers in range(1, self._job.model.shape.layers))
        return next(filter(self._fits, spills), None)

    def _first_that_fits(self, shrinking: list[Setup]) -> Setup | None:
        position = bisect_left(shrinking, True, key=self._fits)
        return shrinking[position] if position < len(shrinking) else None

    def _memory(self, setup: Setup) -> Memory:
        return self._backend.memory(self._job, self._support, setup)

    def _fits(self, setup: Setup) -> bool:
        memory = self._memory(setup)
        host_has_room = setup.device.kind == "cpu" or memory.host <= self._job.machine.memory_free
        return host_has_room and memory.total <= _free(setup)

    def _result(self, setup: Setup, compromise: int) -> Fit:
        return Fit(setup, self._memory(setup), compromise, tuple(self._changes(setup)))

    def _changes(self, setup: Setup) -> Iterator[Change]:
        def too_large(instead: Setup, how: str) -> str:
            return f"{how} it needs {size(self._memory(instead).total)}, and {size(_free(instead))} is free"

        model, first = self._job.model, self._setup(self._counts[0], self._dtypes[0], None)
        least = replace(setup, context=self._shortest, quantize=None)
        if setup.dtype != model.weights.dtype:
            if setup.dtype == first.dtype:
                why = self._why_dtype
            elif setup.quantize:
                why = "what is not quantised needs only 16 bits"
            else:
                why = too_large(replace(least, dtype="float32"), "in float32")
            yield Change("dtype", model.weights.dtype, setup.dtype, why)
        if len(setup.devices) > len(first.devices):
            yield Change("devices", len(first.devices), len(setup.devices), too_large(first, "on one device"))
        if setup.context < self._default_context and not self._settings.context:
            why = too_large(replace(setup, context=self._longest), f"at {self._longest} tokens")
            why = "the engine ran out of memory" if setup.context == self._longest else why
            yield Change("context", self._default_context, setup.context, why)
        if setup.quantize:
            why = (
                "--quantize asks for it" if self._settings.quantize else too_large(least, f"in {setup.dtype}")
            )
            yield Change("quantization", None, setup.quantize, why)
        if setup.cpu_layers:
            why = too_large(replace(setup, cpu_layers=0), "with none")
            yield Change("layers on the CPU", 0, setup.cpu_layers, why)

    def _refusal(self, smallest: Setup) -> DoesNotFit:
        memory, stored = self._memory(smallest), self._job.model.weights.quantization
        on_cpu = smallest.device.kind == "cpu"
        if memory.total <= _free(smallest):
            cause, needed, free = "host-out-of-memory", memory.host, self._job.machine.memory_free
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


def _free(setup: Setup) -> int:
    return min(device.memory_free for device in setup.devices)
