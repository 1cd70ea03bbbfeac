"""Turns a failed process into an error that names the cause."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from launcher.causes import ExitCode, find_cause
from launcher.diagnosis import Finding, diagnose_text, fatal_exception
from launcher.errors import StokerError
from launcher.process.kept import KeptProcess
from launcher.process.serving_output import WITHHELD, ServingOutput
from launcher.workers.messages import MARK

LAST_LINES = 6
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def fatal_signal(code: int) -> signal.Signals | None:
    return signal.Signals(code - 128) if 128 < code < 160 else None


def describe_exit(code: int) -> str:
    number = fatal_signal(code)
    return f"was killed by {number.name}" if number else f"exited with code {code}"


def explain_failure(
    what: str, process: KeptProcess, cause: str, evidence: Sequence[str] = (), diagnose: bool = True
) -> StokerError:
    """The error for a failed process. With `diagnose`, a cause found in its output replaces `cause`.

    An unconfirmed cause that would prevent the fallback to another engine is only mentioned.
    """
    lines = [line for line in list(process.lines) if not line.startswith(MARK)]
    finding = diagnose_text("\n".join([*lines, *evidence])) if diagnose else None
    return _error(what, process, cause, finding, evidence, lines)


def explain_last_words(
    what: str,
    process: KeptProcess,
    cause: str,
    evidence: Sequence[str],
    output: ServingOutput,
    since: float,
    requests: str,
) -> StokerError:
    """Like `explain_failure`, for an engine whose output may quote its clients' prompts.

    Only output `since` the last progress is read, and phrases that are also in `requests` are ignored.
    """
    last_words = output.since(since)
    if fatal_signal(process.wait(0) or 0) in FROM_OUTSIDE:  # The output does not explain a kill.
        last_words = []
    finding = diagnose_text("\n".join([*(line.text for line in last_words), *evidence]), echoed=requests)
    if finding and not output.logs_prompts:
        finding = replace(finding, evidence=(f"The engine's last output had the words: {finding.wording}",))
        process.add_to_log(f"{finding.evidence[0]}\n")
    public = [line.public for line in last_words if line.public != WITHHELD]
    if len(public) < len(last_words):
        public.append(WITHHELD)
    return _error(what, process, cause, finding, evidence, public)


def _error(
    what: str,
    process: KeptProcess,
    cause: str,
    finding: Finding | None,
    evidence: Sequence[str],
    lines: Sequence[str],
) -> StokerError:
    exit_code = find_cause(cause).exit_code or ExitCode.ENGINE_FAILED
    message = f"{what}."
    quoted = list(evidence) or _last_words(lines)
    if finding and not finding.confirmed and _stops_fallback(finding.cause.id) and not _stops_fallback(cause):
        message = f"{message} A guess from its output: {finding.cause.summary}"
        quoted = [*dict.fromkeys([*finding.evidence, *quoted])]
    elif finding:
        cause = finding.cause.id
        message = f"{message} {finding.cause.summary}"
        exit_code = finding.cause.exit_code or exit_code
        quoted = [*dict.fromkeys([*finding.evidence, *evidence])]
    error = StokerError(cause, message, None, exit_code, {"log": str(process.log), "evidence": quoted})
    error.returncode = process.wait(0)
    return error


def _last_words(lines: Sequence[str]) -> list[str]:
    """The last lines. Those are often a parent's, so the exception of its child comes before them."""
    last = list(lines[-LAST_LINES:])
    exception = fatal_exception(lines)
    if exception and exception not in last:
        last.insert(0, exception)
    return [line[:300] for line in last]


def _stops_fallback(cause: str) -> bool:
    return StokerError(cause, "").scope != "engine"  # The scope depends on the phase, which an error knows.
