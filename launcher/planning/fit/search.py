"""Fits one backend's job into memory, with the smallest compromise that is enough.

In order: more devices; a context as short as is usable; lower precision, as in precision.py; a shorter
context still; the backend's offloads to the CPU. candidate.py adds the last step, the CPU.
It then gives what is left of the memory to capacity.py and speculation.py.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from launcher.backend import Change, Job, Layout, Setup
from launcher.errors import StokerError
from launcher.planning.dtype import choose_dtypes
from launcher.planning.fit import capacity
from launcher.planning.fit.layouts import Layouts, layouts_for, layouts_if_quantized
from launcher.planning.fit.memory_check import MemoryCheck, does_not_fit, why_too_large
from launcher.planning.fit.precision import Compromise, Precision, precisions
from launcher.planning.plan import Aim, Constraints, is_requantized
from launcher.units import MIB

LONGEST_DEFAULT_CONTEXT = 32768
USABLE_CONTEXT = 8192
SHORTEST_CONTEXT = 2048
CONTEXT_STEP = 256
CONTEXTS_IN_A_COPY = 4  # With room for fewer, the devices do better to share one copy.
TOKENS_FOR_A_BATCH = 64 * 1024  # For throughput, each copy must hold 64 usual requests.
NEGLIGIBLE = 128 * MIB


def default_context(job: Job) -> int:
    """The context to aim for without --context. The model's store may keep one for it."""
    preset = None if job.model.pooling else job.model.presets.context
    return min(job.model.shape.context, preset or LONGEST_DEFAULT_CONTEXT)


class Fitter:
    def __init__(self, check: MemoryCheck, layouts: list[Layout], constraints: Constraints, aim: Aim) -> None:
        self._aim = aim
        self._check = check
        self._job = job = check.job
        self._dtypes, self._why_dtype = choose_dtypes(job, check.support, constraints)
        self._uses_every_device = job.preference == "throughput" and check.support.splits_heads
        self._layouts = layouts_for(check, layouts)
        self._default_context = default_context(job)
        self._limit = check.support.context_limit
        default = min(self._default_context, self._limit.tokens) if self._limit else self._default_context
        # With the cache's size given, a shorter context would save nothing.
        fixed = job.settings.context or min(job.settings.cache_tokens or 0, default)
        learned = check.calibration.longest_context or default
        self._longest = fixed or min(default, learned)
        self._usable = fixed or min(USABLE_CONTEXT, self._longest)
        self._shortest = fixed or min(SHORTEST_CONTEXT, self._longest)
        self._concurrency = job.settings.asked_concurrency or self._least_concurrency()

    def fit(self) -> tuple[Setup, Compromise]:
        """The best setup that fits, and what it gives up."""
        setup, compromise = self._fit_memory()
        if self._limit and self._limit.tokens < self._default_context and not self._job.settings.context:
            is_usable = self._limit.tokens >= USABLE_CONTEXT
            limited = Compromise.REDUCED_CONTEXT if is_usable else Compromise.BARELY_USABLE_CONTEXT
            compromise = max(compromise, limited)
        return setup, compromise

    def _fit_memory(self) -> tuple[Setup, Compromise]:
        offered = precisions(self._check, self._dtypes)
        layouts_at = cache(self._layouts_at)
        layouts = {
            step: layouts_at(step.quantize) for step in offered if self._aim.quantize in (None, step.quantize)
        }
        steps = [step for step in layouts if layouts[step].single]
        if not steps:
            raise StokerError("quantization-unsupported", f"{self._job.engine} cannot run it that way.")
        for layout in layouts[steps[0]].data_parallel:
            setup = self._setup(layout, steps[0])
            roomy = max(setup.cache_size, CONTEXTS_IN_A_COPY * setup.context)
            if self._uses_every_device:
                roomy = setup.cache_size or TOKENS_FOR_A_BATCH
            if self._check.fits(replace(setup, cache_size=roomy)):
                return setup, steps[0].compromise
        for step in steps:
            setups = [self._setup(layout, step) for layout in layouts[step].single]
            for setup in reversed(setups) if self._uses_every_device else setups:
                if self._check.fits(setup):
                    return setup, step.compromise
            if shortened := self._shorten(setups, self._usable):
                return shortened, max(step.compromise, Compromise.REDUCED_CONTEXT)
        # Now at the lowest precision, which leaves the most room.
        if shortened := self._shorten(setups, self._shortest):
            return shortened, max(step.compromise, Compromise.BARELY_USABLE_CONTEXT)
        smallest = replace(setups[-1], context=self._shortest)
        offloaded = self._offload(replace(smallest, context=self._usable)) or self._offload(smallest)
        if offloaded:
            compromise = (
                Compromise.LAYERS_ON_THE_CPU if offloaded.cpu_layers else Compromise.EXPERTS_ON_THE_CPU
            )
            return offloaded, compromise
        if self._job.settings.force:
            return smallest, Compromise.LAYERS_ON_THE_CPU
        raise does_not_fit(self._check, smallest)

    def _layouts_at(self, quantize: str | None) -> Layouts:
        """Weights that the plan quantises get kernels that may take fewer splits."""
        layouts = self._layouts
        if quantize and not self._job.settings.quantize and not self._job.model.weights.quantization:
            layouts = layouts_if_quantized(self._check, quantize)
        counts = range(self._aim.least_devices, (self._aim.most_devices or len(self._job.devices)) + 1)
        return layouts._replace(single=[layout for layout in layouts.single if layout.devices in counts])

    def _least_concurrency(self) -> int:
        """The concurrency to fit with: 1 where each further request takes a window or state of its own."""
        usual = capacity.usual_concurrency(self._check.support)
        one = Setup(self._job.devices[:1], self._dtypes[0], self._longest, concurrency=1)
        several = replace(one, concurrency=usual)
        added = self._check.memory(several).kv_cache - self._check.memory(one).kv_cache
        has_own_state = self._job.model.shape.states or any(c.window for c in self._job.model.shape.caches)
        return 1 if has_own_state and added > NEGLIGIBLE else usual

    def _setup(self, layout: Layout, step: Precision) -> Setup:
        return Setup(
            self._job.devices[: layout.devices],
            step.dtype,
            self._longest,
            step.quantize,
            layout.nodes,
            cpu_layers=self._check.overrides.cpu_layers or 0,
            cpu_expert_layers=self._check.overrides.cpu_expert_layers or 0,
            cache_bits=step.cache_bits,
            concurrency=self._concurrency,
            cache_size=self._job.settings.cache_tokens or 0,
            stages=layout.stages,
            copies=layout.copies,
            speculation=self._check.support.speculations[-1],
        )

    def _shorten(self, setups: list[Setup], least: int) -> Setup | None:
        """The longest context that fits, on as many devices as help."""
        contexts = (*range(self._longest // CONTEXT_STEP * CONTEXT_STEP, least, -CONTEXT_STEP), least)

        def fits(setup: Setup, context: int) -> bool:
            return self._check.fits(replace(setup, context=context))

        for setup in reversed(setups):
            if fits(setup, least):
                position = bisect_left(contexts, True, key=partial(fits, setup))
                return replace(setup, context=contexts[position])
        return None

    def _offload(self, setup: Setup) -> Setup | None:
        if self._job.settings.strict:
            return None
        offloads = self._check.backend.offloads(self._job, self._check.support, setup)
        # The first that the device can hold also asks the least of the host.
        first = bisect_left(offloads, True, key=self._check.fits_device)
        return next(filter(self._check.fits, offloads[first : first + 1]), None)

    def changes(self, setup: Setup) -> Iterator[Change]:
        """How the setup differs from the model as published, each with its reason."""
        too_large = partial(why_too_large, self._check)
        model = self._job.model
        settings = self._job.settings
        first = self._setup(self._layouts.single[0], Precision(Compromise.NONE, self._dtypes[0]))
        usable = replace(setup, context=self._usable, cpu_layers=0, cpu_expert_layers=0)
        at_16_bits = f"at 16 bits and {self._usable} tokens"
        if setup.dtype != model.weights.dtype:
            if setup.dtype == first.dtype:
                why = self._why_dtype
            elif setup.quantize:
                why = "what is not quantised needs only 16 bits"
            else:
                why = too_large(replace(usable, dtype="float32"), "in float32") + "; --strict forbids this"
            yield Change("dtype", model.weights.dtype, setup.dtype, why)
        if len(setup.devices) > len(first.devices):
            why = too_large(replace(first, quantize=self._aim.quantize), "on one device")
            if self._aim.least_devices > 1:
                why = "they share each layer, for speed; --devices names others"
            elif self._uses_every_device:
                why = "--prefer throughput uses them all; --devices names fewer"
            yield Change("devices", len(first.devices), len(setup.devices), why)
        default = self._default_context
        if setup.context < default and not settings.context:
            why = "--cache-tokens holds no more"
            if self._limit and setup.context == self._limit.tokens:
                why = f"past that, {self._limit.why}"
            elif not settings.cache_tokens:
                why = too_large(replace(setup, context=default), f"at {default} tokens")
            yield Change("context", default, setup.context, why)
        if setup.quantize:
            is_rounded_twice = is_requantized(self._check.backend, self._job, self._check.support)
            is_rest = model.weights.quantization and not is_rounded_twice
            stored = None if is_rest else model.weights.quantization
            if settings.quantize:
                why = "--quantize asks for it"
            elif self._aim.quantize:
                why = f"requantised in a copy: {self._aim.why}" if stored else self._aim.why
            elif stored:
                why = "requantised in a copy, since no engine can run it here as it is; --strict forbids this"
            else:
                why = f"{too_large(replace(usable, quantize=None), at_16_bits)}; --strict forbids this"
            what = "quantization of the 16-bit weights" if is_rest else "quantization"
            yield Change(what, stored and stored.label, setup.quantize, why)
        if setup.cache_bits == 8:
            why = f"{too_large(replace(usable, cache_bits=16), at_16_bits)}; --cache-bits 16 forbids this"
            if self._check.support.needs_8bit_cache:
                why = "the checkpoint asks for it"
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
