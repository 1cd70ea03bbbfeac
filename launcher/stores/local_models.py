"""The models that are already on this machine: in the Hub cache, and in Ollama's store."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from launcher.stores import ollama
from launcher.stores.huggingface.hub_cache import hub_cache


@dataclass(frozen=True)
class LocalModel:
    reference: str  # what to write for MODEL
    store: Literal["hub", "ollama"]
    revision: str | None = None  # if the cache has not the main branch


def local_models() -> Iterator[LocalModel]:
    for storage in sorted(hub_cache().glob("models--*"), key=lambda path: path.name.lower()):
        if snapshots := list(storage.glob("snapshots/*/")):
            repo = storage.name.removeprefix("models--").replace("--", "/")
            newest = max(snapshots, key=os.path.getmtime).name
            yield LocalModel(repo, "hub", None if (storage / "refs/main").exists() else newest)
    for name in ollama.list_manifests():
        yield LocalModel(ollama.SCHEME + name, "ollama")
