"""Fits one backend's job into memory, with the smallest compromise that is enough.

In order: more devices; a context as short as is usable; lower precision, as in precision.py; a shorter
context still; experts, and then whole layers, on the CPU. candidate.py adds the last step, the CPU.
What is left of the memory then goes to capacity.py and speculation.py.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from launcher.backend import Change, Memory, Setup
from launcher.errors import StokerError
from launcher.planning.dtype import choose_dtypes
from launcher.planning.fit import capacity
from launcher.planning.fit.memory_check import MemoryCheck, on_host
from launcher.planning.fit.precision import Compromise, Precision, precisions
from launcher.planning.fit.speculation import with_speculation
from launcher.planning.fit.splits import Split, as_copies, splits
from launcher.planning.plan import Constraints
from launcher.units import MIB, size

LONGEST_DEFAULT_CONTEXT = 32768
USABLE_CONTEXT = 8192
SHORTEST_CONTEXT = 2048
CONTEXT_STEP = 256
CONTEXTS_IN_A_COPY = 4  # With room for fewer, the devices do better to share one copy.
NEGLIGIBLE = 128 * MIB
EARLIER = "an earlier start needed more memory than planned"


class DoesNotFit(StokerError):
    shortfall: tuple[bool, float]  # for ranking: whether it is on the CPU, then needed over free memory


@dataclass(frozen=True)
class Fit:
    setup: Setup
    memory: Memory
    compromise: int
    changes: tuple[Change, ...]


class Fitter:
    def __init__(self, check: MemoryCheck, constraints: Constraints) -> None:
        job, support, settings = check.job, check.support, check.job.settings
        self._check, self._job, self._support, self._settings = check, job, support, settings
        self._memory, self._fits, self._free = check.memory, check.fits, check.free
        self._dtypes, self._why_dtype = choose_dtypes(job, support, constraints)
        self._splits = splits(job, support, check.overrides)
        self._default_context = min(job.model.shape.context, LONGEST_DEFAULT_CONTEXT)
        # With the cache's size given, a shorter context would save nothing.
        fixed = settings.context or (
            settings.cache_tokens and min(settings.cache_tokens, self._default_context)
        )
        self._longest = fixed or min(
            self._default_context, check.lesson.longest_context or self._default_context
        )
        self._usable = fixed or min(USABLE_CONTEXT, self._longest)
        self._shortest = fixed or min(SHORTEST_CONTEXT, self._longest)
        self._concurrency = settings.asked_concurrency or self._least_concurrency()

    def fit(self) -> Fit:
        steps = precisions(self._job, self._support, self._dtypes)
        if copies := self._copies(steps[0]):
            return self._result(copies, steps[0].compromise)
        for step in steps:
            setups = [self._setup(split, step) for split in self._splits]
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

    def _least_concurrency(self) -> int:
        """Where each request has its own window or state, more requests must not cost context or bits."""
        usual = min(capacity.PERSONAL_CONCURRENCY, capacity.default_concurrency(self._job, self._support))
        one = Setup(self._job.devices[:1], self._dtypes[0], self._longest, concurrency=1)
        added = self._memory(replace(one, concurrency=usual)).kv_cache - self._memory(one).kv_cache
        has_own_state = self._job.model.shape.states or any(c.window for c in self._job.model.shape.caches)
        return 1 if has_own_state and added > NEGLIGIBLE else usual

    def _setup(self, split: Split, step: Precision) -> Setup:
        return Setup(
            self._job.devices[: split.devices],
            step.dtype,
            self._longest,
            step.quantize,
            self._settings.nodes,
            cpu_layers=self._check.overrides.cpu_layers or 0,
            cpu_expert_layers=self._check.overrides.cpu_expert_layers or 0,
            cache_bits=step.cache_bits,
            concurrency=self._concurrency,
            cache_size=self._settings.cache_tokens or 0,
            stages=split.stages,
            copies=split.copies,
            speculation=self._support.speculations[-1],
        )

    def _copies(self, best: Precision) -> Setup | None:
        if not (split := as_copies(self._job, self._support, self._check.overrides)):
            return None
        setup = self._setup(split, best)
        roomy = replace(setup, cache_size=max(setup.cache_size, CONTEXTS_IN_A_COPY * setup.context))
        return setup if self._fits(roomy) else None

    def _shorten(self, setups: list[Setup], least: int) -> Setup | None:
        """The longest context that fits, on as many devices as help."""
        contexts = (*range(self._longest // CONTEXT_STEP * CONTEXT_STEP, least, -CONTEXT_STEP), least)

        def fits(setup: Setup, context: int) -> bool:
            return self._fits(replace(setup, context=context))

        for setup in reversed(setups):
            position = bisect_left(contexts, True, key=partial(fits, setup))
            if position < len(contexts):
                return replace(setup, context=contexts[position])
        return None

    def _spill(self, setup: Setup) -> Setup | None:
        """Experts go first: each token uses only a few of them, so the CPU has little to read."""
        if not self._support.spills or self._settings.strict or setup.device.kind in ("cpu", "mps"):
            return None
        overrides = self._check.overrides
        layers, has_experts = self._job.model.shape.layers, self._job.model.weights.expert_values > 0
        most = layers if has_experts and self._support.spills_experts else 0
        spills = [replace(setup, cpu_expert_layers=count) for count in range(1, most + 1)]
        spills += [replace(setup, cpu_expert_layers=most, cpu_layers=count) for count in range(1, layers)]
        given = {name: getattr(overrides, name) for name in ("cpu_layers", "cpu_expert_layers")}
        given = {name: value for name, value in given.items() if value is not None}
        spills = [replace(spill, **given) for spill in spills] if given else spills
        # The first that the device can hold also asks the least of the host.
        first = bisect_left(spills, True, key=self._check.fits_device)
        return next(filter(self._fits, spills[first : first + 1]), None)

    def _result(self, fitted: Setup, compromise: int) -> Fit:
        setup = with_speculation(fitted, self._check)
        memory = self._memory(setup)
        if memory.kv_cache_min is None:
            one_request = self._memory(replace(setup, concurrency=1, cache_size=0)).kv_cache
            memory = replace(memory, kv_cache_min=one_request)
        return Fit(setup, memory, compromise, tuple(self._changes(fitted)))

    def _changes(self, setup: Setup) -> Iterator[Change]:
        def too_large(instead: Setup, how: str) -> str:
            memory, free = self._memory(instead), self._free(instead)
            needed = memory.total
            if needed <= free:
                needed, free = on_host(instead, memory), self._job.machine.memory_free
            if needed <= free:
                return (
                    EARLIER if self._check.lesson.most_memory else "the arguments after `--` limit its memory"
                )
            return f"{how} it needs {size(needed)}, and {size(free)} is free"

        model, settings, stored = self._job.model, self._settings, self._job.model.weights.quantization
        first = self._setup(self._splits[0], Precision(Compromise.NONE, self._dtypes[0], None, 16))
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
            why = too_large(
                replace(setup, context=self._default_context), f"at {self._default_context} tokens"
            )
            why = "--cache-tokens holds no more" if settings.cache_tokens else why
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
        if self._check.overrides.cpu_layers or self._check.overrides.cpu_expert_layers:
            why = "the arguments after `--` ask for it"
        if setup.cpu_expert_layers:
            yield Change("layers with experts on the CPU", 0, setup.cpu_expert_layers, why)
        if setup.cpu_layers:
            yield Change("layers on the CPU", 0, setup.cpu_layers, why)

    def _refusal(self, smallest: Setup) -> DoesNotFit:
        memory, stored = self._memory(smallest), self._job.model.weights.quantization
        on_cpu = smallest.device.kind == "cpu"
        fix, cause = "Use a smaller or quantised model, or free some memory.", "out-of-memory"
        if memory.kv_cache > (given := self._check.overrides.cache_bytes or memory.kv_cache):
            needed, free, fix = (
                memory.kv_cache,
                given,
                "Give the engine a larger cache, or leave that to the plan.",
            )
            detail = (
                f"of cache for {smallest.context} tokens, and the arguments after `--` allow {size(free)}"
            )
        elif (
            memory.total <= self._free(smallest) and on_host(smallest, memory) > self._job.machine.memory_free
        ):
            cause = "host-out-of-memory"
            needed, free = on_host(smallest, memory), self._job.machine.memory_free
            detail = f"of main memory to load, and {size(free)} is free"
        elif memory.total <= self._free(smallest):
            needed, free, fix = memory.total, self._check.lesson.most_memory, f"{fix} --force tries it again."
            detail = "by its estimate, and an earlier start like this one ran out of memory"
        else:
            needed, free = memory.total, self._free(smallest)
            label = stored.label if stored and not self._support.dequantize else smallest.dtype
            each = f"on each of {smallest.shares} devices " if smallest.shares > 1 else ""
            place = "in main memory" if on_cpu else f"on the {smallest.device.name}"
            draft = " with the draft's" if "draft" in smallest.speculation.methods else ""
            holder = "an input" if self._job.model.pooling else "a cache"
            detail = (
                f"{each}({size(memory.weights)} of {smallest.quantize or label} weights{draft}, {holder} of "
                f"{smallest.cache_tokens} tokens), and {size(free)} is free {place}"
            )
        error = DoesNotFit(cause, f"{self._job.engine} needs {size(needed)} {detail}.", fix)
        error.shortfall = (on_cpu, needed / max(free, 1))
        return error
