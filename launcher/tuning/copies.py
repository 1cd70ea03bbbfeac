"""Removes the prepared copies that were made only for the tuning."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher.provisioning import cleanup
from launcher.tuning.candidates import Candidate


class PreparedCopies:
    """Make it before anything is prepared."""

    def __init__(self, home: Path) -> None:
        self._there_before = set(home.glob("prepared/*"))

    def remove(self, losers: Sequence[Candidate], keeping: Sequence[Candidate]) -> None:
        for folder in _copies(losers) - _copies(keeping) - self._there_before:
            with suppress(OSError):  # It was never made. One that a server uses by now stays.
                cleanup.remove(folder)


def _copies(candidates: Sequence[Candidate]) -> set[Path]:
    return {part.model_folder for each in candidates for part in each.plan.parts if part.recipe.needs_copy}
