"""serve plan MODEL"""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import ModelsArgument, Session, with_settings
from launcher.cli.output import labelled, rejection_lines, show
from launcher.config import FLAGS
from launcher.units import size

if TYPE_CHECKING:
    from launcher.hardware.machine import Device, Machine
    from launcher.planning.plan import Plan
    from launcher.planning.together import JointPlan

BAR_WIDTH = 40
DETAILS = ("Prompts", "Lacks", "Convert", "Fallback", "Rejected", "Command")  # shown only with -v


@with_settings(*FLAGS)
def plan(
    session: Session,
    model: ModelsArgument = None,
    detach: Annotated[bool, typer.Option("--detach", hidden=True)] = False,
) -> None:
    """Say what `run` would do with the same flags, and why. Downloads no weights, and starts nothing."""
    from launcher.cli.other_choices import choice_lines
    from launcher.cli.survey import plan_for_every_profile
    from launcher.config.model_list import listed_models, without_attached
    from launcher.facts.gather import gather_each
    from launcher.hardware.profiles import means_all
    from launcher.planning.together import plan_together

    listed = without_attached(listed_models(model, session.settings), session.reporter)
    if means_all(session.settings.profile):
        plan_for_every_profile(session, listed)
        return
    every = gather_each(listed, to_run=False)
    made = plan_together(every, session.settings)

    def for_people() -> None:
        _show(made, session.reporter.verbose)
        show(labelled("Prefer", "\n".join(choice_lines(made, every, session.settings))))
        if not session.reporter.verbose:
            show(labelled("More", "-v adds the other engines, what this one lacks, and its command."))

    session.answer(made.to_json(), for_people)


def _show(made: "JointPlan", verbose: bool) -> None:
    machine = made.machine
    is_one = len(made.plans) == 1
    profile = f"{machine.name}: " if machine.is_profile else ""
    show(labelled("Machine", profile + machine.describe()))
    for problem in machine.unusable:
        show(labelled("Warning", f"{problem.message} {problem.fix}"))
    for each in made.plans:
        if not is_one:
            show()
        _show_plan(each, "free" if is_one or each in made.taking_turns else "in its share", verbose)
    if not is_one:
        lines = (
            f"{size(taken)} of {size(d.memory_free)} free {_place(d, machine)}" for d, taken in made.memory()
        )
        show("\n" + labelled("In turns" if made.taking_turns else "Together", "\n".join(lines)))
    if made.tip:
        show(labelled("Tip", made.tip))


def _place(device: "Device", machine: "Machine") -> str:
    if device.kind == "cpu":
        return "in main memory"
    number = f" (device {machine.accelerators.index(device)})" if len(machine.accelerators) > 1 else ""
    return f"on the {device.name}{number}"


def _show_plan(plan: "Plan", available: str, verbose: bool) -> None:
    from launcher.planning.kept_state import describe_state

    state = describe_state(plan)
    download, conversion = plan.download_bytes, plan.conversion
    step = plan.setup.step_tokens
    sections = {
        "Warning": list(plan.warnings),
        "Model": [plan.model.describe()],
        "Engine": [f"{plan.describe()} ({plan.reason})"],
        "Tuned": [plan.tuning.describe()] if plan.tuning else [],
        "Capacity": [plan.describe_capacity()],
        "Drafting": [plan.describe_speculation()] if plan.setup.speculation.methods or verbose else [],
        "Memory": _memory_lines(plan, available),
        "State": [state] if state else [],
        "Changes": list(map(str, plan.changes)),
        "Prompts": [f"are read {step} tokens at a time"] if step else [],
        "Lacks": [", ".join(plan.lacks)] if plan.lacks else [],
        "Install": [f"{needs.summary}, about {size(needs.disk_bytes)}" for needs in plan.to_install],
        "Download": [size(download)] if download else [],
        "Convert": [f"{size(conversion.memory)} of RAM and {size(conversion.disk)} of disk, once"]
        if conversion.memory
        else [],
        "Wait": [f"a first answer {plan.first_answer.describe()}"],
        "Fallback": [", ".join(plan.fallbacks)] if plan.fallbacks else [],
        "Rejected": rejection_lines([rejection.to_json() for rejection in plan.rejected]),
        "Tip": list(plan.advice),
        "Command": [shlex.join(plan.preview().command)],
    }
    for label, lines in sections.items():
        if lines and (verbose or label not in DETAILS):
            show(labelled(label, "\n".join(lines)))


def _memory_lines(plan: "Plan", available: str) -> list[str]:
    memory = plan.memory
    parts = {"# weights": memory.weights, "= cache": memory.kv_cache, "+ overhead": memory.overhead}
    parts = {label: amount for label, amount in parts.items() if amount or plan.task == "generate"}
    scale = BAR_WIDTH / max(plan.available, memory.total)
    bar = "".join(label[0] * max(1, round(amount * scale)) for label, amount in parts.items())
    each = " on each device" if plan.setup.shares * plan.setup.copies > 1 else ""
    if plan.job.settings.max_memory and plan.setup.device.memory_withheld:
        available = "within --max-memory" if available == "free" else available
    if plan.setup.device.integrated:
        each = f", and {size(memory.host)} of the same memory for the host"
    return [
        f"[{bar:.<{BAR_WIDTH}.{BAR_WIDTH}}] {size(memory.total)} of {size(plan.available)} {available}{each}",
        "   ".join(f"{label} {size(amount)}" for label, amount in parts.items()),
    ]
