"""Notices that a model has been replaced, repaired or pulled again."""

from contextlib import suppress
from pathlib import Path

from launcher.config.model_list import ListedModel
from launcher.errors import StokerError
from launcher.files import file_stamp
from launcher.stores.table import parse_reference

# Deep enough for a cache's snapshots/REVISION/FILE.
PATTERNS = ("[!.]*", "[!.]*/[!.]*", "[!.]*/[!.]*/[!.]*")


class ModelWatch:
    """Remembers how a model's files are now. It opens none of them."""

    def __init__(self, listed: ListedModel) -> None:
        settings = listed.settings
        self._location: Path | None = None
        with suppress(StokerError, OSError):
            reference = parse_reference(listed.model, hub=settings.hub)
            self._location = reference.store.location(reference, settings.home)
        self._stamps = self._read_stamps()

    def has_changed(self) -> bool:
        """Also true for a model that could not be found, since it may have come."""
        return self._location is None or self._read_stamps() != self._stamps

    def _read_stamps(self) -> set[tuple[object, ...]]:
        if self._location is None:
            return set()
        paths = [self._location]
        with suppress(OSError):  # It is being removed.
            for pattern in PATTERNS:
                paths += self._location.glob(pattern)
        return set(map(file_stamp, paths))
