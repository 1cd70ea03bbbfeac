"""serve plan MODEL"""

import shlex
from typing import TYPE_CHECKING

from launcher.cli.command import ModelArgument, Session, with_settings
from launcher.cli.output import labelled, rejection_lines, show
from launcher.settings import PLANNING
from launcher.units import size

if TYPE_CHECKING:
    from launcher.planning.plan import Plan

BAR_WIDTH = 40


@with_settings(*PLANNING)
def plan(session: Session, model: ModelArgument) -> None:
    """Say what would happen, and why. Downloads no weights, and installs and starts nothing."""
    from launcher.cli.survey import plan_for_every_profile
    from launcher.hardware.profiles import means_all
    from launcher.planning.gather import gather_facts
    from launcher.planning.planner import make_plan

    if means_all(session.settings.profile):
        plan_for_every_profile(session, model)
        return
    made = make_plan(gather_facts(model, session.settings, to_run=False))
    session.answer(made.to_json(), lambda: _show_plan(made))


def _show_plan(plan: "Plan") -> None:
    machine, download, conversion = plan.job.machine, plan.download_bytes, plan.conversion
    sections = {
        "Machine": [f"{machine.name}: {machine.describe()}" if machine.is_profile else machine.describe()],
        "Warning": [f"{problem.message} {problem.fix}" for problem in machine.unusable] + list(plan.warnings),
        "Model": [plan.model.describe()],
        "Engine": [f"{plan.describe()} ({plan.reason})"],
        "Capacity": [plan.describe_capacity()],
        "Drafting": [plan.describe_speculation()],
        "Memory": _memory_lines(plan),
        "Changes": list(map(str, plan.changes)),
        "Lacks": [", ".join(sorted(plan.engine.api.missing))] if plan.engine.api.missing else [],
        "Install": [f"{needs.summary}, about {size(needs.disk_bytes)}" for needs in plan.to_install],
        "Download": [size(download)] if download else [],
        "Convert": [f"{size(conversion.memory)} of RAM and {size(conversion.disk)} of disk, once"]
        if conversion.memory
        else [],
        "Fallback": [", ".join(plan.fallbacks)] if plan.fallbacks else [],
        "Rejected": rejection_lines([rejection.to_json() for rejection in plan.rejected]),
        "Tip": list(plan.advice),
        "Command": [shlex.join(plan.preview().command)],
    }
    for label, lines in sections.items():
        if lines:
            show(labelled(label, "\n".join(lines)))


def _memory_lines(plan: "Plan") -> list[str]:
    memory = plan.memory
    parts = {"# weights": memory.weights, "= cache": memory.kv_cache, "+ overhead": memory.overhead}
    scale = BAR_WIDTH / max(plan.available, memory.total)
    bar = "".join(label[0] * max(1, round(amount * scale)) for label, amount in parts.items())
    each = " on each device" if plan.setup.shares * plan.setup.copies > 1 else ""
    if plan.setup.device.integrated:
        each = f", and {size(memory.host)} of the same memory for the host"
    return [
        f"[{bar:.<{BAR_WIDTH}.{BAR_WIDTH}}] {size(memory.total)} of {size(plan.available)} free{each}",
        "   ".join(f"{label} {size(amount)}" for label, amount in parts.items()),
    ]
