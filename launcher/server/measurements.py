"""Records what a start really took, or that it ran out of memory, for the plans of later starts."""

from dataclasses import replace

from launcher.causes import Remedy, find_cause
from launcher.errors import StokerError
from launcher.facts import calibrations
from launcher.hardware.detect import detect_accelerators
from launcher.planning.calibration import Calibration
from launcher.planning.plan import Plan
from launcher.server.engine import EngineProcess
from launcher.server.remedies import after_running_out
from launcher.units import GIB, size

MOST_EXCESS = 4 * GIB  # More is likely another program's, which started meanwhile.


def note_start(engine: EngineProcess, is_alone: bool) -> str:
    """Record the memory that a start took, and return a line that tells the user."""
    plan = engine.plan
    measured = _measure(engine, is_alone)
    predicted = f"{size(plan.memory.total)} predicted under full load"
    if measured <= 0:
        return f"{predicted}, not measurable here"
    estimate = plan.memory.total - plan.calibration.unpredicted_bytes
    excess = measured - estimate
    if plan.setup.device.kind == "mps":  # The measurement includes the host's part.
        excess -= plan.memory.host
    excess = max(0, min(excess, MOST_EXCESS))  # An idle engine is below its peak, so less teaches nothing.
    _remember(plan, replace(plan.calibration, unpredicted_bytes=excess, measured=measured, estimate=estimate))
    return f"{predicted}, {size(measured)} measured now"


def note_failure(error: StokerError, plan: Plan) -> None:
    if find_cause(error.cause).remedy is Remedy.LESS_MEMORY and error.phase in ("start", "serve"):
        _remember(plan, after_running_out(plan, error.cause))


def _remember(plan: Plan, calibration: Calibration) -> None:
    calibrations.remember(
        plan.job.settings.home, plan.model, plan.job.machine, plan.backend_name, calibration
    )


def _measure(engine: EngineProcess, is_alone: bool) -> int:
    plan = engine.plan
    if plan.setup.device.kind in ("cpu", "mps"):
        return engine.resident_bytes()
    if not is_alone:  # A card's free memory does not say which model took the rest.
        return 0
    free = {card.selector: card.memory_free for card in detect_accelerators(plan.job.machine).accelerators}
    return max(d.memory_unused - free.get(d.selector, d.memory_unused) for d in plan.setup.devices)
