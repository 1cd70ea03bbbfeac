"""What all remote stores share: a pinned revision, plans from headers, and starts without the network."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoAnswer
from dataclasses import replace
from functools import partial
from pathlib import Path

from launcher.errors import StokerError
from launcher.models.model_files import ModelFiles
from launcher.models.origin import RemoteFile, Snapshot
from launcher.process.probe import in_background
from launcher.stores.blob_cache import holds_weights
from launcher.stores.download_cache import DownloadCache
from launcher.stores.model_store import ModelStore, Reference, T
from launcher.stores.remote_files import RemoteFiles
from launcher.stores.store_client import TIMEOUT, StoreClient, StoreUnavailable

TIMEOUT_WHEN_CACHED = 3
# The causes that reading a snapshot can end in, if only some of its files were downloaded.
SIGNS_OF_A_PART = ("weights-missing", "weights-corrupt", "tokenizer-broken", "model-not-found")

Listing = tuple[str, Mapping[str, RemoteFile]]
_asked_ahead: dict[tuple[str, str], Future[Listing]] = {}  # by address and branch; each is used once


class RemoteStore(ModelStore):
    """A store whose files are downloaded. A subclass needs `resolve`, `connect` and its names.

    provisioning/ fetches, verifies and removes the files of every such store, through its client and cache.
    """

    title: str  # what messages call it
    default_branch = "main"
    offline_switches = "--offline"  # for messages
    # False if a name may mean another model at another endpoint, so that "not found" must be believed.
    has_global_names = True

    @abstractmethod
    def connect(self) -> StoreClient:
        """A client. Import its library here, so that a local model is planned without that cost."""

    def cache(self, home: Path) -> DownloadCache:
        return DownloadCache(home / "stores" / self.name)

    @property
    def cache_title(self) -> str:
        return f"the {self.title.removeprefix('the ')} cache"

    def is_offline(self) -> bool:
        """Whether the store's own configuration forbids the network."""
        return False

    def asked_branch(self, reference: Reference) -> str:
        return reference.revision or self.default_branch

    def list_models(self, home: Path) -> Iterator[Reference]:
        cache = self.cache(home)
        for name in cache.model_names():
            snapshots = cache.snapshot_folders(name)
            if not snapshots:
                continue
            reference = Reference(self, self.scheme + name, name)
            if not cache.branch_folder(name, self.default_branch).exists():
                reference = replace(reference, revision=max(snapshots, key=os.path.getmtime).name)
            yield reference

    def weights_here(self, reference: Reference, home: Path) -> list[str]:
        cache = self.cache(home)
        folder = cache.branch_folder(reference.name, self.asked_branch(reference))
        return list(filter(holds_weights, cache.downloaded_files(folder)))

    def location(self, reference: Reference, home: Path) -> Path:
        return self.cache(home).model_folder(reference.name)

    def ask_ahead(self, reference: Reference, home: Path) -> None:
        """Begin to ask what a downloaded model's branch stands for now. The next `read` takes the reply."""
        if not self.is_offline() and self._cached_snapshot(reference, self.cache(home)):
            branch = self.asked_branch(reference)
            listing = partial(self.connect().list_files, reference.name, branch)
            _asked_ahead[reference.address, branch] = in_background(listing)

    def read(self, reference: Reference, reader: Callable[[ModelFiles], T], home: Path, offline: bool) -> T:
        """Read the current revision. A whole copy in the cache stands in for a slow or absent store."""
        cache = self.cache(home)
        is_offline = offline or self.is_offline()
        cached = self._cached_snapshot(reference, cache)
        listed = None
        if cached and not is_offline:
            try:
                listed = self._listed_snapshot(reference, TIMEOUT_WHEN_CACHED)
            except StokerError as error:  # Whatever else is wrong with the store, the cache may do.
                if error.cause == "model-not-found" and not (self.has_global_names or reference.revision):
                    raise

        lacking = f"{reference.name} is not in {self.cache_title}"
        if cached and not listed:
            try:
                return reader(RemoteFiles(reference.text, cached, cache, self.connect))
            except StokerError as error:
                if error.cause not in SIGNS_OF_A_PART:
                    raise
                lacking = f"There is no whole copy in {self.cache_title} ({error.message.rstrip('.')})"
        if is_offline:
            fix = f"Run `serve prepare {reference.address}` once without {self.offline_switches}."
            raise StokerError("hub-unreachable", f"{lacking}, and the network is off.", fix)

        listed = listed or self.connect().with_retries(partial(self._listed_snapshot, reference, TIMEOUT))
        files = RemoteFiles(reference.text, listed, cache, self.connect)
        try:
            return reader(files)
        except StokerError as error:
            if error.scope != "model" or not files.distrust_cache(error):
                raise
        return reader(files)

    def _cached_snapshot(self, reference: Reference, cache: DownloadCache) -> Snapshot | None:
        branch = self.asked_branch(reference)
        files = cache.downloaded_files(cache.branch_folder(reference.name, branch))
        if not any(map(holds_weights, files)):
            return None
        return self._snapshot(reference, cache.revision_of(reference.name, branch), files)

    def _listed_snapshot(self, reference: Reference, seconds: float) -> Snapshot:
        client = self.connect()
        branch = self.asked_branch(reference)
        listing = _asked_ahead.pop((reference.address, branch), None)
        listing = listing or in_background(partial(client.list_files, reference.name, branch))
        try:
            revision, files = listing.result(seconds)
        except NoAnswer as error:
            raise StoreUnavailable(client, "it did not answer in time", "never") from error
        # All of these may become paths in the cache.
        for path in (revision, *files, *(file.checksum for file in files.values() if file.checksum)):
            if not path or path.startswith("/") or ".." in path.split("/"):
                raise StoreUnavailable(client, f"its list of files holds the path {path!r}", "never")
        return self._snapshot(reference, revision, files)

    def _snapshot(self, reference: Reference, revision: str, files: Mapping[str, RemoteFile]) -> Snapshot:
        branch = self.asked_branch(reference)
        return Snapshot(self.name, reference.name, reference.address, branch, revision, files)
