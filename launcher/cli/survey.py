"""serve plan MODEL --profile all"""

import re
import shutil
import textwrap
from dataclasses import replace

from launcher.cli.command import Session
from launcher.cli.output import show
from launcher.errors import StokerError
from launcher.hardware.machine import Machine
from launcher.planning.plan import SCHEMA, Facts, Plan
from launcher.planning.planner import make_plan
from launcher.planning.precision import Compromise
from launcher.planning.survey import facts_for_every_profile
from launcher.units import GIB

HEAD = ("Profile", "GiB", "Engine", "Weights", "Context", "Reqs", "Cache", "Tokens/s", "Compromise")
NARROWEST, WIDEST = 80, 100
ASIDES = re.compile(r"^No engine can run this model here\. | \(.*?\)")
LOSSES = {  # the largest that a plan makes
    Compromise.NONE: "",
    Compromise.SHORTER_CONTEXT: "context",
    Compromise.SHORT_CONTEXT: "context",
    Compromise.DEQUANTIZED: "memory",
    Compromise.EIGHT_BIT_CACHE: "cache bits",
    Compromise.EXPERTS_ON_THE_CPU: "part CPU",
    Compromise.SPILLED: "part CPU",
}


def plan_for_every_profile(session: Session, model: str) -> None:
    every = facts_for_every_profile(model, session.settings)
    # Looking for a larger machine is slow, and only the largest has none in the list.
    results = [(facts.machine, _attempt(facts, finds_larger=facts is every[-1])) for facts in every]
    refusals = [result.message for _, result in results if isinstance(result, StokerError)]
    if len(refusals) == len(results) and len(set(refusals)) == 1:
        # No machine is the cause, so this raises the one refusal, with commands for all of them.
        make_plan(replace(every[-1], settings=session.settings))
    documents = [{"profile": machine.name, **result.to_json()} for machine, result in results]
    session.answer({"schema": SCHEMA, "profiles": documents}, lambda: _show(every[0], results))


def _attempt(facts: Facts, finds_larger: bool) -> Plan | StokerError:
    try:
        return make_plan(facts, finds_larger=finds_larger)
    except StokerError as error:
        return error


def _show(facts: Facts, results: list[tuple[Machine, Plan | StokerError]]) -> None:
    width = max(NARROWEST, min(WIDEST, shutil.get_terminal_size((WIDEST, 0)).columns))
    rows = [HEAD, *((machine.name, _memory(machine), *_cells(result)) for machine, result in results)]
    # A row's last cell takes no part in the widths, so a refusal runs on across the columns.
    widths = [max(len(row[n]) for row in rows if n < len(row) - 1) for n in range(len(HEAD) - 1)]
    last = max(len(row[-1]) for row in rows if len(row) == len(HEAD))
    gap = 2 if sum(widths) + 2 * len(widths) + last <= width else 1
    show(textwrap.fill(facts.models[0].describe(), width) + "\n")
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
        result.backend,
        result.quantization or setup.dtype,
        str(setup.context),
        str(setup.concurrency * setup.copies),
        _thousands(setup.cache_tokens * setup.copies),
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
    is_smaller_copy = any(change.what in ("model", "file") for change in plan.changes)
    if is_smaller_copy and compromise < Compromise.SHORT_CONTEXT:
        return "precision"
    return LOSSES.get(compromise, "precision")
