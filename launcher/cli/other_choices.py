"""The lines of a plan that say what the other values of --prefer would give."""

from collections.abc import Sequence
from typing import get_args

from launcher.config import Preference, Settings
from launcher.errors import StokerError
from launcher.planning.first_answer import duration
from launcher.planning.plan import Facts, Plan
from launcher.planning.together import JointPlan, plan_together

SAME = "the same plan"


def choice_lines(made: JointPlan, every: Sequence[Facts], settings: Settings) -> list[str]:
    """The preference in force, and then a line for each other outcome."""
    in_force = list(dict.fromkeys(plan.job.preference for plan in made.plans))
    is_default = not any(plan.job.settings.prefer for plan in made.plans)
    current = _describe(made)
    choices: dict[str, list[str]] = {}
    for preference in get_args(Preference):
        if [preference] != in_force:
            outcome = _outcome([facts.with_flags(prefer=preference) for facts in every], settings)
            choices.setdefault(SAME if outcome == current else outcome, []).append(preference)
    lines = [f"--prefer {_either(names)}: {outcome}" for outcome, names in choices.items()]
    return [" and ".join(in_force) + (", the default here" if is_default else ""), *lines]


def _either(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def _outcome(every: Sequence[Facts], settings: Settings) -> str:
    try:
        return _describe(plan_together(every, settings, finds_larger=False))
    except StokerError as error:
        return f"refused [{error.cause}]"


def _describe(made: JointPlan) -> str:
    if len(made.plans) > 1:
        return "; ".join(f"{plan.name} with {_describe_plan(plan)}" for plan in made.plans)
    (plan,) = made.plans
    return f"{_describe_plan(plan)}, first answer in {duration(plan.first_answer.seconds)}"


def _describe_plan(plan: Plan) -> str:
    parts = [plan.describe(), f"{plan.setup.concurrency * plan.setup.copies} at once"]
    if plan.speed:
        parts.append(f"{plan.speed} tokens/s")
    return ", ".join(parts)
