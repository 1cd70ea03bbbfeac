"""The precisions that a job may run in, best first, and the order of all compromises."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from launcher.backend import Job, Support
from launcher.config import Dtype
from launcher.errors import StokerError


class Compromise(IntEnum):
    NONE = 0
    SHORTER_CONTEXT = 1
    DEQUANTIZED = 2  # 4-bit weights that take the memory of 16
    HALF_PRECISION = 3
    EIGHT_BIT_CACHE = 4
    EIGHT_BITS = 5
    SIX_BITS = 6
    FIVE_BITS = 7
    FOUR_BITS = 8
    SHORT_CONTEXT = 9  # less than a usable one
    REQUANTIZED = 10
    EXPERTS_ON_THE_CPU = 11
    SPILLED = 12
    ON_THE_CPU = 20  # added to the others


WEIGHT_STEPS = {
    "8bit": Compromise.EIGHT_BITS,
    "6bit": Compromise.SIX_BITS,
    "5bit": Compromise.FIVE_BITS,
    "4bit": Compromise.FOUR_BITS,
}


@dataclass(frozen=True)
class Precision:
    compromise: Compromise
    dtype: Dtype
    quantize: str | None
    cache_bits: int


def precisions(job: Job, support: Support, dtypes: tuple[Dtype, ...]) -> list[Precision]:
    """An 8-bit cache loses less than the next step down in the weights, so it is tried first."""
    asked = job.settings.cache_bits
    if asked == 8 and not support.quantizes_cache:
        message = f"{job.engine} does not support an 8-bit cache for this model."
        raise StokerError("quantization-unsupported", message, "Leave out --cache-bits.")
    may_shrink = asked is None and support.quantizes_cache and not job.settings.strict
    steps = []
    for compromise, dtype, quantize in _of_weights(job, support, dtypes):
        steps.append(Precision(compromise, dtype, quantize, asked or 16))
        if may_shrink and (quantize or dtype == dtypes[-1]):
            steps.append(Precision(max(compromise, Compromise.EIGHT_BIT_CACHE), dtype, quantize, 8))
    return steps


def _of_weights(
    job: Job, support: Support, dtypes: tuple[Dtype, ...]
) -> Iterator[tuple[Compromise, Dtype, str | None]]:
    settings, stored = job.settings, job.model.weights.quantization
    offered = [bits for bits in WEIGHT_STEPS if bits in support.quantizes]
    if stored and support.requantizes:
        yield from ((Compromise.REQUANTIZED, dtypes[-1], bits) for bits in _requantized(job, offered))
        return
    if settings.quantize in WEIGHT_STEPS:
        if objection := _objection(job, support, offered):
            raise StokerError("quantization-unsupported", objection, "Leave out --quantize.")
        if not stored:
            yield Compromise.NONE, dtypes[-1], settings.quantize
            return
    yield Compromise.NONE, dtypes[0], None
    if settings.strict:
        return
    if len(dtypes) > 1:
        yield Compromise.HALF_PRECISION, dtypes[1], None
    if not stored and settings.quantize is None and settings.dtype is None:
        yield from ((WEIGHT_STEPS[bits], dtypes[-1], bits) for bits in offered)


def _requantized(job: Job, offered: list[str]) -> list[str]:
    settings, stored = job.settings, job.model.weights.quantization
    assert stored is not None
    if settings.quantize in offered:
        return [str(settings.quantize)]
    if settings.quantize or settings.strict:
        flag = f"--quantize {settings.quantize}" if settings.quantize else "--strict"
        message = f"{job.engine} must requantise a {stored.label} checkpoint, and {flag} forbids that."
        raise StokerError("quantization-unsupported", message, f"Leave out {flag}.")
    # More than two extra bits keep nothing more of what was rounded already.
    return [bits for bits in offered if int(bits[0]) <= stored.bits + 2] or offered


def _objection(job: Job, support: Support, offered: list[str]) -> str | None:
    engine, asked, stored = job.engine, job.settings.quantize, job.model.weights.quantization
    if stored and asked != f"{stored.bits}bit":
        return f"{engine} does not support --quantize {asked} for a {stored.label} checkpoint."
    if stored:
        return f"{engine} needs these weights at 16 bits." if support.dequantize else None
    if not offered:
        return f"{engine} does not support --quantize for this model on the {job.device.name}."
    return None if asked in offered else f"{engine} supports only --quantize {' or '.join(offered)}."
