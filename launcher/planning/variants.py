"""The plans that --prefer chooses among: other engines, fewer bits, smaller GGUF files and other splits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.backend import Backend
from launcher.errors import StokerError
from launcher.models.model import Model
from launcher.planning.candidate import plan_with
from launcher.planning.fit.capacity import is_for_one_person
from launcher.planning.fit.precision import Compromise
from launcher.planning.fit.search import USABLE_CONTEXT
from launcher.planning.plan import Aim, Facts, Plan

AS_PUBLISHED = 16  # stands for the weights as they are, whatever their bits
# The best known type of each size. Others are hardly smaller, or are slow on some devices.
USUAL_GGUF_TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M")
OBSTACLES = ("disk-full", "host-out-of-memory", "engine-not-installed")  # that the user can remove


def _has_usual_type(file: Model) -> bool:
    stored = file.weights.quantization
    return stored is not None and stored.label in USUAL_GGUF_TYPES


class Variants:
    """Makes the variants of `first`, the plan that loses the least. Each precision is planned only once."""

    def __init__(
        self, first: Plan, others: Sequence[Plan], backends: Sequence[Backend], facts: Facts
    ) -> None:
        """`others` are the plans of other engines for the same file. Only `backends` may be used."""
        self.first = first
        self.obstacle: StokerError | None = None  # the last that kept a plan with fewer bits from being made
        self._own_plans = {plan.backend_name: plan for plan in (*others, first)}
        self._backends = backends
        self._facts = facts
        takes_more = first.job.preference in ("speed", "throughput")
        self._most_devices = len(first.job.devices if takes_more else first.setup.devices)
        self._made: dict[int, list[Plan]] = {}

    def bits_of(self, plan: Plan) -> int:
        """The bits that the plan rounds weights to, or those of the smaller file that it takes."""
        if plan.setup.quantize:
            return int(plan.setup.quantize[0])
        return AS_PUBLISHED if plan.model is self._facts.models[0] else plan.bits

    def at(self, bits: int) -> list[Plan]:
        """The plans with these bits that give up nothing else that matters."""
        if bits not in self._made:
            plans = (plan for backend in self._backends for plan in self._on(backend, bits))
            self._made[bits] = list(filter(self._is_acceptable, plans))
        return self._made[bits]

    def _on(self, backend: Backend, bits: int) -> Iterator[Plan]:
        own = self._own_plans.get(backend.name)
        model = self.first.model
        if own and bits == self.bits_of(own) == self.bits_of(self.first):
            yield own
            yield from self._attempts(backend, model, self._other_splits(own, Aim()))
            if model.weights.format != "gguf":
                return
        if self._facts.settings.fixes_precision:
            return
        if model.weights.format == "gguf":
            if file := self._smaller_file(bits):
                yield from self._attempts(backend, file, [Aim(why=self._why(bits))])
        elif bits <= self.bits_of(self.first) and self._can_quantize(own, bits):
            aim = Aim(f"{bits}bit", why=self._why(bits))
            for plan in self._attempts(backend, model, [aim]):
                yield plan
                yield from self._attempts(backend, model, self._other_splits(plan, aim))

    def _can_quantize(self, own: Plan | None, bits: int) -> bool:
        """Whether an engine may offer these bits, going by its own plan. That has the most that fit."""
        if own is None:
            return bits < AS_PUBLISHED
        return f"{bits}bit" in own.support.quantizes and self.bits_of(own) >= bits

    def _attempts(self, backend: Backend, model: Model, aims: Sequence[Aim]) -> Iterator[Plan]:
        for aim in aims:
            try:
                yield plan_with(backend, model, self._facts, aim)
            except StokerError as error:
                if error.cause in OBSTACLES:
                    self.obstacle = error

    def _other_splits(self, plan: Plan, aim: Aim) -> list[Aim]:
        """Aims for tensor parallelism: over more devices, or over fewer in place of a pipeline."""
        if not plan.support.splits_heads:
            return []
        used = len(plan.setup.devices)
        counts = range(used + 1, self._most_devices + 1)
        aims = [replace(aim, least_devices=count) for count in counts if count % 2 == 0]
        if plan.setup.stages > 1 and is_for_one_person(plan.job):
            aims.append(replace(aim, most_devices=used - 1))
        return aims

    def _smaller_file(self, bits: int) -> Model | None:
        """Of the smaller files with these bits: one that is on the disk, or of the usual type."""
        current = self.first.model
        if bits >= self.first.bits and current.is_downloaded:
            return None
        files = []
        for model in self._facts.models:
            stored = model.weights.quantization
            if stored and stored.bits == bits and model.weights.stored_bytes < current.weights.stored_bytes:
                files.append(model)
        return max(files, key=lambda file: (file.is_downloaded, _has_usual_type(file)), default=None)

    def _why(self, bits: int) -> str:
        first = self.first
        purpose = f"--prefer {first.job.preference} takes it"
        if first.job.preference == "balanced":
            purpose = "for speed" if bits >= 8 else "with more bits it would answer slowly"
        if bits == self.bits_of(first):
            return f"{purpose}; --strict forbids this"
        return f"{purpose}; --prefer quality keeps {first.quantization or first.setup.dtype}"

    def _is_acceptable(self, plan: Plan) -> bool:
        first = self.first
        if plan is first:
            return True
        if plan.support.dequantize or len(plan.setup.devices) > self._most_devices:
            return False
        if first.abilities - plan.abilities:
            return False
        if plan.setup.context < min(first.setup.context, USABLE_CONTEXT):
            return False
        left_device = plan.compromise >= Compromise.ON_THE_CPU
        if left_device and first.compromise < Compromise.ON_THE_CPU:
            return False
        compromise = plan.compromise % Compromise.ON_THE_CPU
        if compromise == Compromise.REQUANTIZED:  # Rounding twice must gain something.
            return plan.bits < first.bits or first.compromise >= Compromise.REQUANTIZED
        bearable = Compromise.FOUR_BITS
        # An engine that quantises as it loads has no estimate, and is too slow to be worth the whole margin.
        if first.setup.quantize and not first.speed and plan.speed and plan.bits == 4:
            bearable = Compromise.THIN_MARGIN
        return compromise <= max(first.compromise % Compromise.ON_THE_CPU, bearable)
