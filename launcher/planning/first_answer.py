"""Estimates the time from `serve` to the first answer: download, install, conversion and start together."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from launcher.backend import ConversionCost, Needs
from launcher.planning.recipes.recipe import Recipe

NETWORK = 50 * 10**6  # bytes a second, or 400 Mbit/s
READING = 10**9  # of weights from the disk
REWRITING = 200 * 10**6  # of weights that are unpickled or merged
PACKED_SHARE = 0.4  # of an install's size on the disk, as it is downloaded


@dataclass(frozen=True)
class FirstAnswer:
    """The seconds that each step takes; 0 for one that is done already."""

    download: float = 0
    install: float = 0  # its download
    build: float = 0
    conversion: float = 0
    start: float = 0

    @property
    def seconds(self) -> float:
        """The two downloads share the network, and a build runs while the model is downloaded."""
        return self.install + max(self.download, self.build) + self.conversion + self.start

    def describe(self) -> str:
        steps = {name: seconds for name, seconds in asdict(self).items() if seconds >= 1}
        text = f"in about {duration(self.seconds)}"
        if len(steps) > 1:
            text += f": {', '.join(f'{name} {duration(seconds)}' for name, seconds in steps.items())}"
        if self.download or self.install:
            text += f" (at {NETWORK // 10**6} MB/s)"
        return text

    def to_json(self) -> dict[str, int]:
        steps = {f"{name}_seconds": round(seconds) for name, seconds in asdict(self).items()}
        return {"seconds": round(self.seconds), **steps}


def install_seconds(missing: Sequence[Needs]) -> float:
    return PACKED_SHARE * sum(needs.disk_bytes for needs in missing) / NETWORK


def conversion_seconds(recipe: Recipe) -> float:
    cost = recipe.converter.cost if recipe.converter else ConversionCost()
    return cost.seconds + (recipe.disk_bytes - cost.disk) / REWRITING


def duration(seconds: float) -> str:
    """A rough time, such as "40 s", "3 min" or "2.5 h"."""
    if seconds < 90:
        return f"{max(1, round(seconds)) if seconds < 10 else round(seconds / 5) * 5} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
