"""The table of stores, and how a MODEL argument finds its store."""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.config import FORMS
from launcher.errors import StokerError, suggest, usage_error
from launcher.models.origin import Snapshot
from launcher.stores.folder import FolderStore
from launcher.stores.huggingface import HuggingFaceStore
from launcher.stores.model_store import AccessToken, ModelStore, Reference
from launcher.stores.ollama import OllamaStore
from launcher.stores.remote_store import RemoteStore

DEFAULT_STORE = HuggingFaceStore()  # for a plain OWNER/NAME
# They are asked in this order. The default comes last, because it refuses every URL that is not its own.
STORES: list[ModelStore] = [
    OllamaStore(),
    FolderStore(),
    DEFAULT_STORE,
]


def parse_reference(text: str, revision: str | None = None) -> Reference:
    if not text.strip():
        raise usage_error("MODEL is empty.", FORMS)
    for store in STORES:
        reference = store.resolve(text, revision)
        if not reference:
            continue
        if revision and not isinstance(store, RemoteStore):
            raise usage_error(f"--revision is for Hub models, and {text} is on this disk.", "Leave it out.")
        return reference
    path = Path(os.path.expanduser(text))
    siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    hint = suggest(path.name, siblings)
    fix = hint if hint.startswith("Did") else FORMS
    raise StokerError("model-not-found", f"There is no folder or file {text}.", fix)


def folder_on_disk(model: str, home: Path) -> Path:
    """The folder of a model that is named by its path or by OWNER/NAME. It need not exist."""
    if os.path.isdir(model):
        return Path(model)
    return DEFAULT_STORE.cache(home).branch_folder(model, DEFAULT_STORE.default_branch)


def list_local_models(home: Path) -> Iterator[Reference]:
    for store in sorted(STORES, key=lambda store: store.name):
        yield from store.list_models(home)


def remote_stores() -> list[RemoteStore]:
    return [store for store in STORES if isinstance(store, RemoteStore)]


def access_tokens() -> list[AccessToken]:
    return [store.token for store in STORES if store.token]


def store_of(snapshot: Snapshot) -> RemoteStore:
    return next(store for store in remote_stores() if store.name == snapshot.store)
