"""Quantised copies of a model that others, or its owner, have published on the Hub."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from launcher.config import Settings
from launcher.facts.inspect import inspect_model
from launcher.models.model import Model, owner_of
from launcher.process.probe import in_background

SEARCH_SECONDS, SECONDS_IN_ALL = 2, 6
MOST_LISTED, MOST_READ = 30, 3  # for the owner, and again for everyone else
OTHER_RUNTIMES = {"mlx", "onnx", "openvino", "coreml", "exl2", "exl3", "mlc-llm"}  # as the Hub's tags

T = TypeVar("T")


def find_quantizations(original: Model, known: Iterable[str]) -> tuple[tuple[Model, ...], ...]:
    """Each repository's models, most downloaded first. `known` ones are read without a search.

    This is only an offer, so whatever fails or is slow is left out.
    """
    repo, started = str(original.origin.repo), time.monotonic()
    searches = [in_background(partial(_search, repo, owner)) for owner in (owner_of(repo), None)]
    found = [name for names in _finished(searches, started + SEARCH_SECONDS) for name in names]
    latest = Settings.model_construct()  # The original's --revision means nothing in another repository.
    reads = [in_background(partial(inspect_model, name, latest)) for name in dict.fromkeys([*known, *found])]
    copies = (
        tuple(model for model in models if _is_copy(model, original))
        for models in _finished(reads, started + SECONDS_IN_ALL)
    )
    return tuple(filter(None, copies))


def _search(repo: str, owner: str | None) -> list[str]:
    """By the owner; or with None, by anyone else."""
    from huggingface_hub import HfApi  # A folder is planned without the cost of this import.

    listed = HfApi().list_models(
        filter=f"base_model:quantized:{repo}", author=owner, sort="downloads", limit=MOST_LISTED
    )
    usable = [entry.id for entry in listed if not OTHER_RUNTIMES & set(entry.tags or ())]
    return [name for name in usable if (owner_of(name) == owner_of(repo)) == bool(owner)][:MOST_READ]


def _finished(futures: list["Future[T]"], deadline: float) -> Iterator[T]:
    for future in futures:
        with suppress(Exception):
            yield future.result(max(0, deadline - time.monotonic()))


def _is_copy(model: Model, original: Model) -> bool:
    """Anyone may tag a repository as a descendant, so check what can be checked."""
    is_alike = (model.shape.layers, model.shape.hidden) == (original.shape.layers, original.shape.hidden)
    keeps_images = model.vision or not original.vision
    return (
        is_alike and keeps_images and model.origin.repo is not None and model.weights.quantization is not None
    )
