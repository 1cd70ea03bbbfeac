"""Puts the speeds that this machine showed in the place of a plan's estimate.

They never decide between plans: a precision that followed them could change from one start to the next.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from launcher.backend import EngineArguments, Knob
from launcher.files import digest
from launcher.planning.plan import Plan
from launcher.planning.speed import MeasuredSpeed, Speed, estimate_speed

FEWEST_SAMPLES = 3
MEASURED_RANGE = 0.15  # to either side
SCALED_RANGE = 0.25


def with_measured_speed(plan: Plan, speeds: Sequence[MeasuredSpeed]) -> Plan:
    known = [speed for speed in speeds if len(speed.samples) >= FEWEST_SAMPLES]
    if not known or plan.task != "generate":
        return plan
    own = measurement_of(plan, ())
    for speed in known:
        if speed.setup == own.setup:
            return replace(plan, speed=Speed.around(speed.rate, MEASURED_RANGE, "measured"))
    errors = [speed.rate / speed.estimate for speed in known if speed.family == own.family and speed.estimate]
    if errors and own.estimate:
        return replace(plan, speed=Speed.around(own.estimate * median(errors), SCALED_RANGE, "scaled"))
    return plan


def measurement_of(plan: Plan, samples: Sequence[float]) -> MeasuredSpeed:
    """The record of these speeds, which the plan's engine gave."""
    estimate = estimate_speed(plan.backend, plan.job, plan.support, plan.setup)
    given = {knob.name: knob.value for knob in knobs_of(plan)}
    family = digest(engine_digest(plan), given, plan.setup.speculation.methods)
    offloaded = (plan.setup.cpu_layers, plan.setup.cpu_expert_layers)
    draft = plan.draft and plan.draft.model.origin.identity
    setup = digest(family, precision_digest(plan), offloaded, draft)
    return MeasuredSpeed(setup, family, tuple(samples), estimate.low if estimate else None)


def engine_digest(plan: Plan) -> str:
    """It changes with the engine's build, its devices, and its arguments other than the knobs."""
    install = plan.environment
    build = install and (install.executable, dict(install.packages))
    devices = [device.name for device in plan.setup.devices]
    return digest(plan.backend_name, build, devices, plan.setup.spills, other_arguments(plan))


def precision_digest(plan: Plan) -> str:
    return digest(plan.model.origin.identity, plan.quantization, plan.setup.dtype, plan.setup.cache_bits)


def knobs_of(plan: Plan) -> Sequence[Knob]:
    return plan.backend.knobs(plan.job, plan.support, plan.setup)


def other_arguments(plan: Plan) -> tuple[str, ...]:
    """The arguments after `--` that set no knob."""
    flags = [flag for knob in knobs_of(plan) for flag in knob.flags]
    return EngineArguments(plan.job.settings.engine_args).without(*flags)
