"""serve explain LOG"""

import sys
from typing import Annotated

import typer

from launcher.cli.options import Session, with_settings
from launcher.cli.output import labelled, show
from launcher.errors import usage_error

NOTHING_FOUND = "If it did fail, give the whole log: the cause is often far above the last error."


@with_settings()
def explain(
    session: Session, log: Annotated[str, typer.Argument(help="A log file, or - for standard input.")]
) -> None:
    """Name the cause of a failure in any engine's log."""
    from launcher.diagnosis import diagnose

    try:
        with open(sys.stdin.fileno() if log == "-" else log, "rb") as stream:
            finding = diagnose(stream)
    except OSError as error:
        raise usage_error(
            f"Cannot read {log}: {error.strerror}.", "Give a log file, or - and a pipe."
        ) from error
    cause, summary, fix = "none", "No known failure shows.", NOTHING_FOUND
    evidence = []
    if finding:
        cause, summary, fix = finding.cause.id, finding.cause.summary, finding.cause.fix
        evidence = list(finding.evidence)
    confirmed = bool(finding and finding.confirmed)
    doubt = " This is a guess." if finding and not confirmed else ""
    quoted = [("", f"| {line}") for line in evidence]
    lines = [("Cause", f"{summary}{doubt} [{cause}]"), *quoted, ("Fix", fix)]
    document = {"cause": cause, "message": summary, "evidence": evidence, "fix": fix, "confirmed": confirmed}
    session.answer(document, lambda: show("\n".join(labelled(*line) for line in lines)))
