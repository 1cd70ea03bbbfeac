"""A guess is called one, and never keeps the next engine from being tried."""

import sys
from pathlib import Path

import pytest
from support.commands import run

from launcher.errors import Phase, StokerError, during
from launcher.process.failure import explain_failure
from launcher.process.kept import KeptProcess, child_environment

LOOSE = "RuntimeError: shard 2 may be truncated"
AMBIGUOUS = "error loading model: missing tensor 'blk.0.toy.weight'"
EXACT = "SafetensorError: Error while deserializing header: HeaderTooLarge"


def fail(output: str, phase: Phase, cause: str, log: Path) -> StokerError:
    command = [sys.executable, "-c", f"raise SystemExit({output!r})"]
    with during(phase), KeptProcess(command, child_environment(), log=log) as process:
        assert process.wait(60) == 1
        return explain_failure("The toy failed", process, cause)


@pytest.mark.parametrize(
    ("output", "phase", "default", "cause", "scope"),
    [
        (EXACT, "start", "engine-failed", "weights-corrupt", "model"),
        (LOOSE, "start", "engine-failed", "engine-failed", "engine"),
        (AMBIGUOUS, "start", "engine-failed", "engine-failed", "engine"),
        ("Killed", "start", "engine-failed", "host-out-of-memory", "engine"),
        ("Killed", "install", "install-failed", "install-failed", "engine"),
        (LOOSE, "download", "hub-unreachable", "weights-corrupt", "model"),
    ],
)
def test_only_a_confirmed_cause_stops_a_fallback(
    tmp_path: Path, output: str, phase: Phase, default: str, cause: str, scope: str
) -> None:
    error = fail(output, phase, default, tmp_path / "log")
    assert (error.cause, error.scope, error.details["evidence"]) == (cause, scope, [output])
    assert ("A guess" in error.message) == (cause == default)


@pytest.mark.parametrize(("log", "confirmed"), [(EXACT, True), (LOOSE, False)])
def test_explain_says_when_it_guesses(tmp_path: Path, log: str, confirmed: bool) -> None:
    (file := tmp_path / "log").write_text(log)
    assert ("This is a guess" not in run("explain", file).out) == confirmed


def test_without_a_known_cause_the_childs_exception_is_quoted_first(tmp_path: Path) -> None:
    output = "ZeroDivisionError: by zero\n" + "  frame\n" * 20 + "RuntimeError: The process is not alive."
    evidence = fail(output, "start", "engine-failed", tmp_path / "log").details["evidence"]
    assert (evidence[0], evidence[-1]) == ("ZeroDivisionError: by zero", output.splitlines()[-1])
