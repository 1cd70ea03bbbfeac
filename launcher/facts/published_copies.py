"""Finds the quantised copies of a model that are published in its store, and remembers the one served."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from launcher.config import Settings
from launcher.facts.read_model import for_another_model, inspect_model
from launcher.files import digest, read_record, slug, write_record
from launcher.models.model import Model
from launcher.models.origin import Origin, Snapshot, is_published_by, owner_of
from launcher.process.probe import in_background
from launcher.stores.table import store_of

FORMAT = 1  # of the records of replacements
FOLDER = "replacements"
SEARCH_SECONDS = 2
SECONDS_IN_ALL = 6
PATIENCE_IF_TRUSTING = 5  # times as long: that user would rather wait than download the original
MOST_READ = 3  # of the owner's, of each trusted publisher's, and of everyone else's

T = TypeVar("T")


def find_quantizations(original: Model, settings: Settings) -> tuple[tuple[Model, ...], ...]:
    """The models of each copy: first the one that was served before, then the most downloaded.

    The original can be served without them, so whatever fails or is slow is left out.
    """
    snapshot = original.origin.snapshot
    assert snapshot is not None
    started = time.monotonic()
    patience = PATIENCE_IF_TRUSTING if settings.trusted_publishers else 1
    publishers = (owner_of(snapshot.name), *settings.trusted_publishers)
    searches = [in_background(partial(_search, snapshot, each, publishers)) for each in (*publishers, None)]
    addresses = [recall_replacement(settings.home, snapshot.address)]
    for found in _finished(searches, started + patience * SEARCH_SECONDS):
        addresses += found
    distinct = dict.fromkeys(filter(None, addresses))
    reads = [in_background(partial(_read_copy, address, original, settings)) for address in distinct]
    return tuple(filter(None, _finished(reads, started + patience * SECONDS_IN_ALL)))


def record_replacement(home: Path, asked: Origin, served: Origin) -> None:
    """Remember what is served, if it is not what was asked for, so that later starts need no search."""
    if served.location != asked.location:
        path = _record_path(home, asked.location)
        write_record(path, FORMAT, {"model": asked.location, "replacement": served.location})


def recall_replacement(home: Path, original: str) -> str | None:
    """The address of the copy that was served for the model at the address `original`."""
    found = (read_record(_record_path(home, original), FORMAT) or {}).get("replacement")
    return found if isinstance(found, str) else None


def _record_path(home: Path, original: str) -> Path:
    return home / FOLDER / f"{slug(original)}-{digest(original)}.json"


def _search(snapshot: Snapshot, publisher: str | None, trusted: Sequence[str]) -> list[str]:
    """The addresses of one publisher's copies; or with None, of those of everyone who is not trusted."""
    names = store_of(snapshot).connect().find_quantizations(snapshot.name, publisher)
    if publisher is None:
        names = [name for name in names if not is_published_by(name, trusted)]
    else:
        names = [name for name in names if is_published_by(name, [publisher])]
    prefix = snapshot.address.removesuffix(snapshot.name)
    return [prefix + name for name in names[:MOST_READ]]


def _read_copy(address: str, original: Model, settings: Settings) -> tuple[Model, ...]:
    models = inspect_model(address, for_another_model(settings).with_flags(force=False))
    return tuple(model for model in models if _is_copy(model, original))


def _finished(futures: list["Future[T]"], deadline: float) -> Iterator[T]:
    for future in futures:
        with suppress(Exception):
            yield future.result(max(0, deadline - time.monotonic()))


def _is_copy(model: Model, original: Model) -> bool:
    """Anyone may label a model as a quantisation of another, so check what can be checked."""
    is_alike = (model.shape.layers, model.shape.hidden) == (original.shape.layers, original.shape.hidden)
    keeps_images = model.vision or not original.vision
    return bool(is_alike and keeps_images and model.origin.snapshot and model.weights.quantization)
