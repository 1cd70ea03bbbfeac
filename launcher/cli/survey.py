"""serve plan MODEL --profile all"""

import re
import shutil
import textwrap
from collections.abc import Sequence

from launcher.cli.options import Session
from launcher.cli.output import show
from launcher.config import Settings
from launcher.config.model_list import ListedModel
from launcher.errors import StokerError
from launcher.facts.every_profile import facts_for_every_profile
from launcher.hardware.machine import Machine
from launcher.planning.fit.precision import Compromise
from launcher.planning.plan import SCHEMA, Facts, Plan
from launcher.planning.together import JointPlan, plan_together
from launcher.units import GIB

HEAD = ("Profile", "GiB", "Engine", "Weights", "Context", "Reqs", "Cache", "Tokens/s", "Compromise")
NARROWEST, WIDEST = 80, 100
ASIDES = re.compile(r"^No engine can run this model here\. | \(.*?\)")
LOSSES = {  # the largest that a plan makes
    Compromise.NONE: "",
    Compromise.REDUCED_CONTEXT: "context",
    Compromise.BARELY_USABLE_CONTEXT: "context",
    Compromise.DEQUANTIZED: "memory",
    Compromise.THIN_MARGIN: "margin",
    Compromise.EIGHT_BIT_CACHE: "cache bits",
    Compromise.EXPERTS_ON_THE_CPU: "part CPU",
    Compromise.LAYERS_ON_THE_CPU: "part CPU",
}


def plan_for_every_profile(session: Session, listed: Sequence[ListedModel]) -> None:
    machines, settings = facts_for_every_profile(listed), session.settings
    # Looking for a larger machine is slow, and only the largest has none in the list.
    results = [(every[0].machine, _attempt(every, settings, every is machines[-1])) for every in machines]
    refusals = [result.message for _, result in results if isinstance(result, StokerError)]
    if len(refusals) == len(results) and len(set(refusals)) == 1:
        # No machine is the cause, so this raises the one refusal, with commands for all of them.
        plan_together([facts.with_flags(profile=settings.profile) for facts in machines[-1]], settings)
    documents = [{"profile": machine.name, **result.to_json()} for machine, result in results]
    session.answer({"schema": SCHEMA, "profiles": documents}, lambda: _show(machines[0], results))


def _attempt(every: Sequence[Facts], settings: Settings, finds_larger: bool) -> JointPlan | StokerError:
    try:
        return plan_together(
            every, settings.with_flags(profile=every[0].machine.name), finds_larger=finds_larger
        )
    except StokerError as error:
        return error


def _show(every: Sequence[Facts], results: list[tuple[Machine, JointPlan | StokerError]]) -> None:
    width = max(NARROWEST, min(WIDEST, shutil.get_terminal_size((WIDEST, 0)).columns))
    rows: list[tuple[str, ...]] = [HEAD]
    for machine, result in results:
        first, *others = map(_cells, [result] if isinstance(result, StokerError) else result.plans)
        rows += [(machine.name, _memory(machine), *first), *(("", "", *cells) for cells in others)]
    # A row's last cell takes no part in the widths, so a refusal runs on across the columns.
    widths = [max(len(row[n]) for row in rows if n < len(row) - 1) for n in range(len(HEAD) - 1)]
    last = max(len(row[-1]) for row in rows if len(row) == len(HEAD))
    gap = 2 if sum(widths) + 2 * len(widths) + last <= width else 1
    show("".join(textwrap.fill(facts.models[0].describe(), width) + "\n" for facts in every))
    for *cells, rest in rows:
        start = "".join(cell.ljust(room + gap) for cell, room in zip(cells, widths, strict=False))
        if len(cells) < len(widths):
            rest = textwrap.shorten(rest, width - len(start), placeholder=" ...")
        show((start + rest).rstrip())
    show("\nReqs: requests that generate at once. Tokens/s: an estimate for one client.")
    show("--profile NAME gives a whole plan, and --profile NAME:4 one for four cards.")
    if isinstance(largest := results[-1][1], StokerError):
        show(largest.fix)


def _memory(machine: Machine) -> str:
    if not (cards := machine.accelerators):
        return "-"
    return f"{f'{len(cards)}x' if len(cards) > 1 else ''}{cards[0].memory_total / GIB:.0f}"


def _cells(result: Plan | StokerError) -> tuple[str, ...]:
    if isinstance(result, StokerError):
        return (f"refused: {ASIDES.sub('', result.message)}",)
    setup, speed = result.setup, result.speed
    return (
        result.backend_name,
        result.quantization or setup.dtype,
        str(setup.context),
        str(setup.concurrency * setup.copies),
        _thousands(setup.cache_tokens * setup.copies) if result.task == "generate" else "-",
        str(speed).replace(" to ", "-") if speed else "-",
        _loss(result),
    )


def _thousands(tokens: int) -> str:
    if tokens >= 10**6:
        return f"{tokens / 10**6:.1f}M"
    return f"{tokens // 1000}k" if tokens >= 10**4 else str(tokens)


def _loss(plan: Plan) -> str:
    if plan.compromise >= Compromise.ON_THE_CPU and plan.job.machine.accelerators:
        return "all CPU"
    compromise = Compromise(plan.compromise % Compromise.ON_THE_CPU)
    if plan.aim and compromise < Compromise.THIN_MARGIN:
        return "for speed"
    is_smaller_copy = any(change.what in ("model", "file") for change in plan.changes)
    if is_smaller_copy and compromise < Compromise.BARELY_USABLE_CONTEXT:
        return "precision"
    return LOSSES.get(compromise, "precision")
