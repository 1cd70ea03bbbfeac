"""Tells the user of a plan, and of what changes when it is made again."""

from launcher.planning.plan import Plan
from launcher.report import Reporter

LONG_WAIT_SECONDS = 60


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
    if plan.tuning and plan.tuning != (last and last.tuning):
        reporter.fact("Tuned", plan.tuning.describe())
    if last is None or last.describe_capacity() != plan.describe_capacity():
        reporter.fact("Capacity", plan.describe_capacity())
    if plan.setup.speculation != (last and last.setup.speculation) and plan.setup.speculation.methods:
        reporter.fact("Drafting", plan.describe_speculation())
    for warning in plan.warnings if last is None else ():
        reporter.warn(warning)
    for change in plan.changes:
        if last is None or change not in last.changes:
            reporter.fact("Change", str(change))
    if last is None and plan.first_answer.seconds >= LONG_WAIT_SECONDS:
        reporter.fact("Wait", f"a first answer {plan.first_answer.describe()}")
    for advice in plan.advice if last is None else ():
        reporter.fact("Tip", advice)
