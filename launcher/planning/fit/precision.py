"""The precisions that a job may run in, best first, and the order of all compromises."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from launcher.backend import Job, Setup, Support
from launcher.config import Dtype
from launcher.errors import StokerError
from launcher.models.formats.gguf_tags import BITS_OF_GGUF_TYPES, PLAIN_GGUF_TYPES, names_with_tag
from launcher.planning.fit.memory_check import MemoryCheck


class Compromise(IntEnum):
    NONE = 0
    REDUCED_CONTEXT = 1
    DEQUANTIZED = 2  # 4-bit weights that take the memory of 16
    HALF_PRECISION = 3
    EIGHT_BIT_CACHE = 4
    EIGHT_BITS = 5
    SIX_BITS = 6
    FIVE_BITS = 7
    FOUR_BITS = 8
    THIN_MARGIN = 9  # less memory stays free for the desktop than `Machine.margin`
    BARELY_USABLE_CONTEXT = 10
    REQUANTIZED = 11
    EXPERTS_ON_THE_CPU = 12
    LAYERS_ON_THE_CPU = 13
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
    quantize: str | None = None
    cache_bits: int = 16


def precisions(check: MemoryCheck, dtypes: tuple[Dtype, ...]) -> list[Precision]:
    """An 8-bit cache loses less than the next step down in the weights, so it is tried first."""
    asked = check.job.settings.cache_bits
    if check.support.needs_8bit_cache:
        asked = 8
    if asked == 8 and not check.support.quantizes_cache:
        message = f"{check.job.engine} does not support an 8-bit cache for this model."
        raise StokerError("quantization-unsupported", message, "Leave out --cache-bits.")
    may_shrink = asked is None and check.support.quantizes_cache and not check.job.settings.strict
    steps = []
    for step in _of_weights(check, dtypes):
        steps.append(replace(step, cache_bits=asked or 16))
        if may_shrink and (step.quantize or step.dtype == dtypes[-1]):
            compromise = max(step.compromise, Compromise.EIGHT_BIT_CACHE)
            steps.append(replace(step, compromise=compromise, cache_bits=8))
    return steps


def _of_weights(check: MemoryCheck, dtypes: tuple[Dtype, ...]) -> Iterator[Precision]:
    job = check.job
    settings = job.settings
    stored = job.model.weights.quantization
    if settings.gguf_type:
        yield _as_gguf_type(check, settings.gguf_type, dtypes)
        return
    if stored and (requantized := check.backend.requantizations(job, check.support)):
        yield from (Precision(Compromise.REQUANTIZED, dtypes[-1], bits) for bits in requantized)
        return
    offered = [bits for bits in WEIGHT_STEPS if bits in check.support.quantizes]
    # A converter that keeps the quantised weights as they are can still quantise the others.
    as_stored = Setup(job.devices[:1], dtypes[0], job.model.shape.context)
    can_quantize = not stored or check.backend.converter(job, check.support, as_stored) is not None
    if can_quantize and settings.quantize in offered:
        yield Precision(Compromise.NONE, dtypes[-1], settings.quantize)
        return
    if settings.quantize in WEIGHT_STEPS and (objection := _objection(job, check.support, offered)):
        raise StokerError("quantization-unsupported", objection, "Leave out --quantize.")
    yield Precision(Compromise.NONE, dtypes[0])
    if settings.strict:
        return
    if len(dtypes) > 1:
        yield Precision(Compromise.HALF_PRECISION, dtypes[1])
    if can_quantize and settings.quantize is None and settings.dtype is None:
        yield from (Precision(WEIGHT_STEPS[bits], dtypes[-1], bits) for bits in offered)


def _as_gguf_type(check: MemoryCheck, asked: str, dtypes: tuple[Dtype, ...]) -> Precision:
    """The precision for a --quantize that names a GGUF type: a file of that type, or a conversion to it."""
    job = check.job
    weights = job.model.weights
    stored = weights.quantization
    fix = f"Name a GGUF repository that has a {asked} file, or leave out --quantize."
    if weights.format == "gguf":
        actual = stored.label if stored else PLAIN_GGUF_TYPES[weights.dtype or "float16"]
        if names_with_tag({actual: actual}, asked):
            return Precision(Compromise.NONE, dtypes[0])
        message = f"--quantize asks for {asked}, and the file of {job.model.origin.name} is {actual}."
    elif "gguf" not in check.backend.formats:
        message = f"{job.engine} does not support GGUF types, such as --quantize {asked}."
        fix = "Give --quantize a number of bits, such as 4bit, or choose another --backend."
        raise StokerError("format-unsupported", message, fix)
    elif stored:
        message = f"A {stored.label} checkpoint is quantised already, so it is not converted to {asked}."
    else:
        offered = [name for name, bits in BITS_OF_GGUF_TYPES.items() if bits in check.support.quantizes]
        if asked in offered:
            return Precision(Compromise.NONE, dtypes[-1], BITS_OF_GGUF_TYPES[asked])
        message = f"{job.engine} does not convert this model to {asked}, only to {', '.join(offered)}."
        if asked in PLAIN_GGUF_TYPES.values():
            fix = "For weights that are not quantised, give --quantize none, and --dtype."
    raise StokerError("quantization-unsupported", message, fix)


def _objection(job: Job, support: Support, offered: list[str]) -> str | None:
    """Why --quantize cannot be followed, if it cannot."""
    asked = job.settings.quantize
    stored = job.model.weights.quantization
    if stored and asked != f"{stored.bits}bit":
        return f"{job.engine} does not support --quantize {asked} for a {stored.label} checkpoint."
    if stored:
        return f"{job.engine} needs these weights at 16 bits." if support.dequantize else None
    if not offered:
        return f"{job.engine} does not support --quantize for this model on the {job.device.name}."
    return None if asked in offered else f"{job.engine} supports only --quantize {' or '.join(offered)}."
