"""Keeps memory free for the desktop on a personal device, as far as the model still runs well.

The whole margin is worth a shorter context and fewer bits. It is not worth a context that is barely usable,
or an offload to the CPU: it shrinks to a quarter to avoid those, to an eighth to avoid a context
under 4096 tokens, and to nothing to avoid a refusal.
On a small card it also shrinks to nothing before whole layers go to the CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from launcher.backend import Device, Setup
from launcher.planning.fit.memory_check import DoesNotFit, MemoryCheck
from launcher.planning.fit.precision import Compromise
from launcher.planning.fit.search import USABLE_CONTEXT
from launcher.planning.plan import Plan
from launcher.units import GIB, size

Result = TypeVar("Result")

THINNER_PARTS = (1 / 2, 1 / 4)  # of the margin
THINNEST_PARTS = (1 / 8, 1 / 16, 1 / 32, 0)
SMALL_CARD = 6 * GIB  # An 8B model at 4 bits needs all of it, and would lose half its speed to a margin.
CONTEXT_GRADES = (USABLE_CONTEXT, USABLE_CONTEXT // 2)


class Fitted(NamedTuple):
    check: MemoryCheck  # with the part of the margin that it keeps
    setup: Setup
    compromise: Compromise


class Loss(NamedTuple):
    """What one or several setups give up that is worse than a thin margin."""

    compromise: int
    short_contexts: int  # A larger compromise hides these.
    cpu_layers: int

    @classmethod
    def of(cls, results: Sequence[Fitted] | Sequence[Plan]) -> "Loss":
        severe = (each.compromise for each in results if each.compromise > Compromise.THIN_MARGIN)
        short = (each.setup.context < grade for each in results for grade in CONTEXT_GRADES)
        return cls(sum(severe), sum(short), sum(each.setup.cpu_layers for each in results))

    @property
    def is_cramped(self) -> bool:
        """Whether a context is below every grade, or several are short."""
        return self.short_contexts >= len(CONTEXT_GRADES)

    def is_near(self, least: "Loss") -> bool:
        """Layers on the CPU take most of a token's time, so twice as many nearly halve the speed."""
        is_alike = self.compromise == least.compromise and self.short_contexts == least.short_contexts
        return is_alike and self.cpu_layers <= 2 * least.cpu_layers


def with_widest_margin(
    attempt: Callable[[float], Result | None], loss: Callable[[Result], Loss], device: Device
) -> Result | None:
    """The result for the largest part of the margin that costs little. `attempt` gives None if none fits."""
    whole = attempt(1)
    if whole is not None and not loss(whole).compromise:
        return whole
    if whole is None and attempt(0) is None:
        return None
    results = list(filter(None, (whole, *map(attempt, THINNER_PARTS))))
    if not results:
        results = list(filter(None, map(attempt, THINNEST_PARTS)))
    elif device.memory_total <= SMALL_CARD and all(loss(result).cpu_layers for result in results):
        thinnest = filter(None, map(attempt, THINNEST_PARTS))
        results += [result for result in thinnest if not loss(result).cpu_layers]
    elif min(map(loss, results)).is_cramped:
        thinner = attempt(THINNEST_PARTS[0])
        if thinner is not None and not loss(thinner).is_cramped:
            results.append(thinner)
    least = min(map(loss, results))
    return next(result for result in results if loss(result).is_near(least))


def fit_with_margin(check: MemoryCheck, fit: Callable[[MemoryCheck], tuple[Setup, Compromise]]) -> Fitted:
    """What `fit` finds with the widest margin. It raises `DoesNotFit` if nothing fits without one."""

    # The engines that keep the whole margin for such a model would serve it without images.
    has_own_image_code = check.job.model.vision and not check.job.model.native

    def attempt(part: float) -> Fitted | None:
        trial = replace(check, margin_part=part)
        with suppress(DoesNotFit):
            setup, compromise = fit(trial)
            if part < 1 and not has_own_image_code:
                compromise = max(compromise, Compromise.THIN_MARGIN)
            if trial.fits(setup):  # --force gives a setup even if none fits.
                return Fitted(trial, setup, compromise)
        return None

    if not any(map(check.margin_on, check.job.devices)):
        return Fitted(check, *fit(check))
    if fitted := with_widest_margin(attempt, lambda fitted: Loss.of([fitted]), check.job.device):
        return fitted
    without_margin = replace(check, margin_part=0)
    return Fitted(without_margin, *fit(without_margin))


def warnings(check: MemoryCheck, setup: Setup) -> Iterator[str]:
    if not check.fits(setup) or replace(check, margin_part=1).fits(setup):
        return
    left = check.left_free(setup)
    yield (
        f"Only {size(left)} stays free, since the model needs the rest. "
        "Another program that takes more than that may end the server."
    )
