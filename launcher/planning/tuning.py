"""What `serve tune` chose for one model on one machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Choice:
    """One way to serve a model, as its differences from the plan that Stoker makes by itself."""

    model: str  # the identity of its files
    flags: Mapping[str, str | bool] = field(default_factory=dict)  # Stoker's own settings
    knobs: Mapping[str, str] = field(default_factory=dict)  # the engine's, by `Knob.name`


@dataclass(frozen=True)
class Tuning:
    choice: Choice
    date: str
    summary: str  # what differs from the untuned plan, and what that gains
    # Digests of the conditions under which it holds; see tuned.py.
    question: str  # the user's settings, and the plan that they led to
    target: str  # the engine's build, the devices and the precision that the knobs were tried on

    def describe(self) -> str:
        return f"{self.summary} (`serve tune`, {self.date})"

    def to_json(self) -> dict[str, Any]:
        settings = {**self.choice.flags, **self.choice.knobs}
        return {"date": self.date, "summary": self.summary, "settings": settings}
