"""Chooses which models to unload. Pure: the ledger says who is loaded, and acts on the answer."""

from collections.abc import Iterable
from dataclasses import dataclass

from launcher.planning.fit.shares import Amounts


@dataclass(frozen=True)
class Resident:
    """A model that holds memory."""

    name: str
    memory: Amounts
    idle_seconds: float  # 0 while it starts or answers
    idle_limit: float | None  # --idle-unload; a model without one stays loaded


def choose_evictions(residents: Iterable[Resident], shortfall: Amounts) -> set[str]:
    """Those past their idle limit; then the least recently used, until the shortfall is made up."""
    chosen = set()
    others = []
    for resident in sorted(residents, key=lambda resident: -resident.idle_seconds):
        if resident.idle_limit is None or not resident.idle_seconds:
            continue
        if resident.idle_seconds > resident.idle_limit:
            chosen.add(resident.name)
            shortfall = shortfall - resident.memory
        else:
            others.append(resident)
    for resident in others:
        if shortfall & resident.memory:
            chosen.add(resident.name)
            shortfall = shortfall - resident.memory
    return chosen
