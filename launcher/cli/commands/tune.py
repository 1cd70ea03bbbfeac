"""serve tune MODEL"""

import re
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import Session, with_settings
from launcher.cli.output import labelled, show, show_table
from launcher.config import FLAGS, Settings
from launcher.errors import usage_error
from launcher.units import size

if TYPE_CHECKING:
    from launcher.tuning.outcome import Outcome

SECONDS_IN = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
SHORTEST_BUDGET = 10
VERDICTS = {"first": "", "won": "won", "lost": "lost", "open": "undecided", "failed": "failed"}


@with_settings(*FLAGS)
def tune(
    session: Session,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="As for run.", show_default=False)
    ] = None,
    budget: Annotated[
        str, typer.Option("--budget", metavar="TIME", help="The most time to take: seconds, or such as 10m.")
    ] = "5m",
    requests: Annotated[
        Path | None, typer.Option("--requests", metavar="FILE", help="Time these requests, in JSON lines.")
    ] = None,
    only: Annotated[
        str, typer.Option("--only", metavar="LIST", help="Vary only these settings, such as threads,batch.")
    ] = "",
) -> None:
    """Time engines, precisions and settings on this machine. Later plans use the fastest that is right."""
    began = time.monotonic()
    from launcher.config.model_list import listed_models
    from launcher.tuning import tuner
    from launcher.tuning.own_requests import read_requests

    seconds = _seconds(budget)
    listed, *others = listed_models([session.whole_name(model)] if model else None, session.settings)
    if others:
        raise usage_error(
            "The settings list several models, and tuning is for one.", "Name it: serve tune MODEL"
        )
    _require_this_machine(listed.settings)
    own = read_requests(requests) if requests else []
    names = only.lower().replace(",", " ").split()
    outcome = tuner.tune(listed.model, session.for_model(listed), seconds, own, names, began)
    document = outcome.to_json()
    session.answer(document, lambda: _show(outcome, document))
    if outcome.is_interrupted:
        raise typer.Exit(128 + signal.SIGINT)


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    seconds = float(found[1]) * SECONDS_IN.get(found[2], 0) if found else 0
    if seconds < SHORTEST_BUDGET:
        message = f"--budget is {text!r}, where a time of {SHORTEST_BUDGET} seconds or more belongs."
        raise usage_error(message, "Write, say, --budget 90 or --budget 10m.")
    return seconds


def _require_this_machine(settings: Settings) -> None:
    given = {"--profile": settings.profile, "--attach": settings.attach, "--nodes": settings.nodes > 1}
    for flag in (flag for flag, value in given.items() if value):
        message = f"`serve tune` starts engines on this machine alone, so it does not take {flag}."
        raise usage_error(message, f"Leave out {flag}.")


def _show(outcome: "Outcome", document: dict[str, Any]) -> None:
    rows = document["candidates"]
    header = ["", "Tokens a second for:", *outcome.workloads, "peak memory", "top token", "lead", ""]
    show_table([header, *(_cells(number, row, document) for number, row in enumerate(rows))])
    show()
    for number, row in enumerate(rows, 1):
        if row["why"]:
            show(labelled(f"Row {number}", row["why"]))
    if outcome.reference:
        reference = f"row {document['reference'] + 1} ({outcome.reference.precision})"
        positions = document["top_token_positions"]
        show(labelled("Answers", f"top token: how often it is that of {reference}, at {positions} positions"))
    if outcome.untried:
        show(labelled("Untried", f"{', '.join(outcome.untried)}: a larger --budget has time for them"))
    if outcome.is_interrupted:
        show(labelled("Stopped", "on request; nothing is stored"))
        return
    if not outcome.tuning:
        rest = "the earlier result stays" if outcome.earlier else "only the plan's speed is stored"
        show(labelled("Result", f"the time ran out before a verdict, so {rest}"))
        return
    kept = "the plan stays: nothing that it may use was faster beyond the noise"
    if len(outcome.champions) > 1:
        label = rows[document["winner"]]["label"]
        kept = f"{label}: {outcome.gain:.2f} times the speed of row 1, over all workloads"
    show(labelled("Result", f"{kept}\nLater plans use this. `serve cache --clean tunings` forgets it."))
    for name in outcome.replaced_arguments:
        show(labelled("Tip", f"Leave out your own setting of {name}: a plan never replaces it."))


def _cells(number: int, row: dict[str, Any], document: dict[str, Any]) -> list[str]:
    speeds = [f"{speed:.{0 if speed >= 100 else 1}f}" if speed else "-" for speed in row["speeds"].values()]
    agreement = row["top_token_agreement"]
    verdict = VERDICTS[row["verdict"]]
    return [
        str(number + 1),
        row["label"],
        *speeds,
        size(row["peak_memory"]) if row["peak_memory"] else "-",
        "" if agreement is None else f"{agreement:.0%}",
        f"{round(100 * (row['lead'] - 1)):+}% on {row['against'] + 1}" if row["lead"] else "",
        "chosen" if number == document["winner"] and document["tuning"] else verdict,
    ]
