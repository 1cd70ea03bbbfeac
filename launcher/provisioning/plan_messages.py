"""Tells the user of a plan, and of what changes when it is made again."""

from launcher.planning.plan import Plan
from launcher.report import Reporter


def announce(plan: Plan, last: Plan | None, reporter: Reporter, with_machine: bool) -> None:
    """Report what is new since the `last` plan, or everything if there was none."""
    if last is None and with_machine:
        reporter.fact("Machine", plan.job.machine.describe())
        for problem in plan.job.machine.unusable:
            reporter.warn(f"{problem.message} {problem.fix}")
    if last is None:
        reporter.fact("Model", plan.model.describe())
    if last is None or last.describe() != plan.describe():
        reporter.fact("Engine", f"{plan.describe()} ({plan.reason})")
    if last is None or last.describe_capacity() != plan.describe_capacity():
        reporter.fact("Capacity", plan.describe_capacity())
    if plan.setup.speculation != (last and last.setup.speculation) and plan.setup.speculation.methods:
        reporter.fact("Drafting", plan.describe_speculation())
    for warning in plan.warnings if last is None else ():
        reporter.warn(warning)
    for change in plan.changes:
        if last is None or change not in last.changes:
            reporter.fact("Change", str(change))
    for advice in plan.advice if last is None else ():
        reporter.fact("Tip", advice)
