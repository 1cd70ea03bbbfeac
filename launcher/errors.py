"""The one error type that library code raises."""

import errno
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from launcher.causes import ExitCode, Scope, find_cause

Phase = Literal["plan", "install", "download", "prepare", "start", "serve"]
OS_CAUSES = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "disk-full")
OS_CAUSES |= dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "permission-denied")
MOST_NAMES = 10

_phase: ContextVar[Phase] = ContextVar("phase", default="plan")


class StokerError(Exception):
    """A failure with a stable `cause` id, a `message` that says what happened, and a `fix`.

    `fix` and `exit_code` default to those of the cause. `details` are further fields of the JSON document.
    `phase` is the step that failed, and `commands` are `serve ...` lines that would work instead.
    """

    returncode: int | None = None  # of the process that failed, if one did

    def __init__(
        self,
        cause: str,
        message: str,
        fix: str | None = None,
        exit_code: ExitCode | None = None,
        details: Mapping[str, Any] | None = None,
        phase: Phase | None = None,
        commands: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.cause, self.message, self.fix = cause, message, fix or find_cause(cause).fix
        self.exit_code = exit_code or find_cause(cause).exit_code or ExitCode.REFUSED
        self.details, self.phase, self.commands = dict(details or {}), phase or _phase.get(), list(commands)

    @property
    def scope(self) -> Scope:
        """Whose fault it is: "engine", "model" or "host". A download is never an engine's."""
        cause = find_cause(self.cause)
        if cause.varies_by_engine and self.phase == "start":
            return "engine"
        return "host" if cause.scope == "engine" and self.phase == "download" else cause.scope

    def with_cause(self, cause: str) -> "StokerError":
        """The same failure, with another cause and that cause's fix."""
        message = self.message.replace(find_cause(self.cause).summary, find_cause(cause).summary)
        error = StokerError(cause, message, None, self.exit_code, self.details, self.phase)
        error.returncode = self.returncode
        return error

    def to_json(self) -> dict[str, Any]:
        error = {key: getattr(self, key) for key in ("cause", "message", "fix", "phase", "commands")}
        return {"ok": False, "error": error, **self.details}


@contextmanager
def during(phase: Phase) -> Iterator[None]:
    """Errors made inside get this phase, and an OSError becomes a StokerError."""
    token = _phase.set(phase)
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        cause = OS_CAUSES.get(error.errno or 0, "io-error")
        raise StokerError(cause, f"{error.strerror or error}{where}.") from error
    finally:
        _phase.reset(token)


def usage_error(message: str, fix: str) -> StokerError:
    return StokerError("usage", message, fix)


def changed_output(folder: Path, names: Sequence[str]) -> StokerError:
    """The refusal to replace files in --out that somebody has changed."""
    message = f"These files in {folder} have changed since Stoker wrote them: {some_of(names)}."
    return StokerError("output-exists", message, "Give --out a new folder, or move those files away.")


def some_of(names: Sequence[str]) -> str:
    """The first few names, and the number of the rest."""
    listed = ", ".join(names[:MOST_NAMES])
    if len(names) > MOST_NAMES:
        return f"{listed} and {len(names) - MOST_NAMES} more"
    return listed


def suggest(word: str, choices: Iterable[str]) -> str:
    """The fix for a misspelt name: the nearest choice, or else all of them."""
    names = sorted(choices)
    by_lower_case = {name.lower(): name for name in names}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean {by_lower_case[nearest[0]]}?" if nearest else f"Choose from: {', '.join(names)}."
