"""A whole remote store, for shelf://OWNER/NAME. Its server is the folder SHELF, with OWNER/NAME/REVISION/FILE."""

import hashlib
import os
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import StokerError
from launcher.models.origin import RemoteFile
from launcher.stores.model_store import AccessToken, Reference
from launcher.stores.remote_store import RemoteStore
from launcher.stores.store_client import RangeReply, StoreClient, StoreUnavailable

CHUNK = 2**16


class ShelfStore(RemoteStore):
    name = "shelf"
    title = "the shelf"
    scheme = "shelf://"
    default_branch = "newest"
    tokens = (AccessToken.held_by("SHELF_TOKEN"),)

    def resolve(self, text, revision):
        if not text.startswith(self.scheme):
            return None
        return Reference(self, text, text.removeprefix(self.scheme), revision)

    def connect(self):
        return ShelfClient(self.title, os.environ["SHELF"])


class ShelfClient(StoreClient):
    """It notes the bytes that it sends in SHELF/sent. SHELF_CUT_AFTER cuts each reply off after so many bytes."""

    def list_files(self, name, branch):
        if not os.path.isdir(self.endpoint):
            raise StoreUnavailable(self, "it is gone", "in a download")
        revisions = sorted(Path(self.endpoint, name).glob("*" if branch == "newest" else branch))
        if not revisions:
            raise StokerError("model-not-found", f"The shelf has no {name}.")
        return revisions[-1].name, {file.name: describe(file) for file in revisions[-1].iterdir()}

    @contextmanager
    def read_range(self, snapshot, path, span):
        data = Path(self.endpoint, snapshot.name, snapshot.revision, path).read_bytes()
        yield RangeReply(self._send(data[span.start : span.stop] if span else data), is_whole_file=not span)

    def _send(self, data):
        for start in range(0, len(data), CHUNK):
            if start >= int(os.environ.get("SHELF_CUT_AFTER", len(data))):
                raise StoreUnavailable(self, "it hung up", os.environ.get("SHELF_RETRY", "always"))
            with open(Path(self.endpoint, "sent"), "a") as log:
                print(len(data[start : start + CHUNK]), file=log)
            yield data[start : start + CHUNK]


def describe(file):
    data = file.read_bytes()
    return RemoteFile(len(data), hashlib.md5(data).hexdigest(), "md5", is_large=file.suffix == ".safetensors")
