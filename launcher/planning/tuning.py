"""What `serve tune` chose for one model on one machine."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

TUNABLE = ("backend", "quantize", "dtype", "no_speculation")  # of Stoker's own settings


@dataclass(frozen=True)
class Choice:
    """One way to serve a model, as its differences from the plan that Stoker makes by itself."""

    model: str  # the identity of its files
    flags: Mapping[str, str | bool] = field(default_factory=dict)  # Stoker's own settings
    knobs: Mapping[str, str] = field(default_factory=dict)  # the engine's, by `Knob.name`

    def describe_knobs(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.knobs.items())


@dataclass(frozen=True)
class Tuning:
    choice: Choice
    time: float  # since the epoch
    summary: str  # what differs from the untuned plan, and what that gains
    # Digests of the conditions under which it holds; see tuned.py.
    question: str  # the user's settings, and the plan that they led to
    target: str  # the engine's build, the devices and the precision that the knobs were tried on

    @property
    def date(self) -> str:
        return time.strftime("%Y-%m-%d", time.localtime(self.time))

    def describe(self) -> str:
        return f"{self.summary} (`serve tune`, {self.date})"

    def to_json(self) -> dict[str, Any]:
        settings = {**self.choice.flags, **self.choice.knobs}
        return {"date": self.date, "summary": self.summary, "settings": settings}
