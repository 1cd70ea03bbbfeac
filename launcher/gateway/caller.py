"""Whose request is being answered."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from launcher.backend.api import Usage


@dataclass
class Caller:
    key_name: str = ""  # empty on a server without keys, and without a valid key
    unfinished: list[Usage] = field(default_factory=list)  # estimates for replies that were left early


CALLER = ContextVar[Caller]("caller")


def current_caller() -> Caller:
    """The gateway's own requests have a caller without a name."""
    return CALLER.get(None) or Caller()
