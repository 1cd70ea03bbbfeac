"""The table of stores, and how a MODEL argument finds its store."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from launcher.config import FORMS, Hub
from launcher.credentials import refuse_credential_in
from launcher.errors import StokerError, suggest, usage_error
from launcher.models.origin import Origin, Snapshot
from launcher.stores.folder import FolderStore
from launcher.stores.huggingface import HuggingFaceStore
from launcher.stores.lmstudio import LmStudioStore
from launcher.stores.model_store import AccessToken, ModelStore, Reference
from launcher.stores.modelscope import InternationalStore, ModelScopeStore
from launcher.stores.object_storage.azure import AzureStore
from launcher.stores.object_storage.gcs import GcsStore
from launcher.stores.object_storage.s3 import S3Store
from launcher.stores.ollama import OllamaStore
from launcher.stores.remote_store import RemoteStore

DEFAULT_STORE = HuggingFaceStore()
MODELSCOPE = ModelScopeStore()
HUBS: dict[Hub, RemoteStore] = {"huggingface": DEFAULT_STORE, "modelscope": MODELSCOPE}  # for OWNER/NAME
HUGGING_FACE_PREFIX = "hf.co/"
# They are asked in this order. The default comes last, because it refuses every URL that is not its own.
STORES: list[ModelStore] = [
    OllamaStore(),
    LmStudioStore(),
    FolderStore(),
    InternationalStore(),
    MODELSCOPE,
    S3Store(),
    GcsStore(),
    AzureStore(),
    DEFAULT_STORE,
]


def parse_reference(text: str, revision: str | None = None, hub: Hub = "huggingface") -> Reference:
    """Find the store of a MODEL argument. A plain OWNER/NAME is in `hub`."""
    if not text.strip():
        raise usage_error("MODEL is empty.", FORMS)
    refuse_credential_in(text)
    for store in STORES:
        reference = store.resolve(text, revision)
        if not reference:
            continue
        if revision and not isinstance(store, RemoteStore):
            raise usage_error(f"--revision is for Hub models, and {text} is on this disk.", "Leave it out.")
        is_plain_name = store is DEFAULT_STORE and text.strip().startswith(reference.name)
        if is_plain_name and HUBS[hub] is not store:
            return replace(parse_reference(HUBS[hub].scheme + text.strip(), revision), text=text)
        return _unambiguous(reference, hub)
    path = Path(os.path.expanduser(text))
    siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    hint = suggest(path.name, siblings)
    fix = hint if hint.startswith("Did") else FORMS
    raise StokerError("model-not-found", f"There is no folder or file {text}.", fix)


def _unambiguous(reference: Reference, hub: Hub) -> Reference:
    """Give a model on Hugging Face an address that says so, if a plain name would lead to another hub."""
    if reference.store is not DEFAULT_STORE or HUBS[hub] is DEFAULT_STORE:
        return reference
    return replace(reference, prefix=HUGGING_FACE_PREFIX)


def hub_of(reference: Reference, otherwise: Hub) -> Hub:
    """The hub that holds a model, if one does."""
    return next((hub for hub, store in HUBS.items() if isinstance(reference.store, type(store))), otherwise)


def folder_on_disk(model: str, home: Path, hub: Hub) -> Path:
    """The folder of a model that is named by its path or by OWNER/NAME. It need not exist."""
    if os.path.isdir(model):
        return Path(model)
    store = next(
        (store for store in remote_stores() if store.scheme and model.startswith(store.scheme)), HUBS[hub]
    )
    return store.cache(home).branch_folder(model.removeprefix(store.scheme), store.default_branch)


def list_local_models(home: Path, hub: Hub) -> Iterator[Reference]:
    for store in sorted(STORES, key=lambda store: store.name):
        for reference in store.list_models(home):
            named = _unambiguous(reference, hub)
            yield replace(named, text=named.prefix + named.text)


def remote_stores() -> list[RemoteStore]:
    return [store for store in STORES if isinstance(store, RemoteStore)]


def access_tokens() -> list[AccessToken]:
    return [token for store in STORES for token in store.tokens]


def stores_of(origins: Iterable[Origin]) -> list[RemoteStore]:
    """The stores that these are downloaded from, and the default one, which a model's own code may use."""
    return list(
        dict.fromkeys([DEFAULT_STORE, *(store_of(each.snapshot) for each in origins if each.snapshot)])
    )


def store_of(snapshot: Snapshot) -> RemoteStore:
    return next(store for store in remote_stores() if store.name == snapshot.store)
