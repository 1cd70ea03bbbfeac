"""serve locks, and serve guard"""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import Session, with_settings
from launcher.cli.output import show, show_table
from launcher.errors import during, usage_error


@with_settings()
def locks(
    session: Session, clean: Annotated[bool, typer.Option("--clean", help="Remove the stale ones.")] = False
) -> None:
    """List torch's JIT build locks, with their owners."""
    from launcher.process.jit.locks import find_locks, known_roots
    from launcher.process.jit.repair import clear

    found = find_locks(known_roots(session.settings.home))
    removed = clear(lock for lock in found if clean and lock.state == "stale")
    if removed:
        session.reporter.fact("Note", "A program that was waiting for one of these must be started again.")
    rows = [
        ("removed" if lock in removed else lock.state, f"pid {lock.pid}" if lock.pid else "", lock.path)
        for lock in found
    ]
    document = {"locks": [{**lock.to_json(), "removed": lock in removed} for lock in found]}
    session.answer(document, lambda: show_table(rows) if rows else show("No build locks."))


@with_settings("lock_timeout")
@during("start")
def guard(session: Session) -> None:
    """Run any program so that it never hangs on a build lock: serve guard -- python app.py"""
    from launcher.backend.python.discovery import describe_python
    from launcher.facts.gather import find_machine
    from launcher.hardware.toolkit import build_variables
    from launcher.process.jit.guard import run_guarded

    if not (command := session.invocation.after_dashes):
        raise usage_error(
            "There is no command to guard.", "Write it after two dashes: serve guard -- python app.py"
        )
    machine, python = find_machine(session.settings), shutil.which(command[0])
    if python and Path(python).name.startswith("python") and machine.cuda_toolkit:
        environment = describe_python(Path(python))
        if mismatch := environment and machine.toolkit_mismatch(environment.cuda):
            session.reporter.warn(
                f"{mismatch} Building kernels will fail: point CUDA_HOME at a matching toolkit."
            )
    # The user's own variables win here: their program may be building for other cards.
    variables = build_variables(machine, machine.accelerators) | dict(os.environ)
    raise typer.Exit(run_guarded(command, variables, session))
