"""What S3, Google Cloud Storage and Azure Blob Storage share: their addresses and their cache."""

import os
import re
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.credentials import redact
from launcher.errors import StokerError, usage_error
from launcher.stores.blob_cache import BlobCache
from launcher.stores.model_store import Reference
from launcher.stores.names import branch_of
from launcher.stores.object_storage.bucket import Bucket
from launcher.stores.proxies import normalize_proxies
from launcher.stores.remote_store import RemoteStore
from launcher.stores.store_client import TIMEOUT, StoreClient

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

BUCKET = re.compile(r"[a-z0-9][\w.-]*", re.A | re.I)
# A tag begins with a letter, since a folder's name may end in a time of day.
ADDRESS = re.compile(r"(?P<name>.*?)/?(?::(?P<tag>[a-z][\w.+-]*|[^:]+\.gguf))?", re.I | re.S)
ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[\w./%-]*)?", re.A | re.I)
NO_RETRIES: "RetryConfig" = {"max_retries": 0}  # Stoker retries by its own rules, and says so.


class BucketStore(RemoteStore):
    """A model is named BUCKET/FOLDER, or BUCKET/FOLDER/FILE.gguf.

    A cloud's metadata service is asked for credentials only if a variable says so. Away from that cloud
    the request would only wait, and on a shared machine its role may not be the user's to take.
    """

    default_branch = "latest"
    has_global_names = False
    credential_advice: str  # how to give credentials, as a sentence

    @abstractmethod
    def endpoint(self) -> str:
        """The server's URL."""

    @abstractmethod
    def open_bucket(self, name: str) -> Bucket:
        """Open a bucket with the credentials that the environment gives. Import obstore here."""

    def resolve(self, text: str, revision: str | None) -> Reference | None:
        address = ADDRESS.fullmatch(text.strip()[len(self.scheme) :])
        if not text.strip().lower().startswith(self.scheme) or not address:
            return None
        bucket, *folders = address["name"].split("/")
        if not BUCKET.fullmatch(bucket) or {"", ".", ".."} & set(folders):
            fix = f"Write {self.scheme}BUCKET/FOLDER, or {self.scheme}BUCKET/FILE.gguf."
            raise StokerError("model-not-found", f"{text} is not an address in {self.title}.", fix)
        if revision and branch_of(revision) != self.default_branch:
            fix = "Leave --revision out, or give the one that `serve plan --json` shows."
            raise usage_error(
                f"{self.title} has no branches or tags, so there is no revision {revision}.", fix
            )
        file = folders[-1] if folders and folders[-1].lower().endswith(".gguf") else None
        return Reference(self, text, address["name"], revision, file or address["tag"])

    def connect(self) -> StoreClient:
        from launcher.stores.object_storage.bucket_client import BucketClient

        # Compose and Kubernetes pass a variable without a value as an empty one, which obstore would use.
        for variable, value in list(os.environ.items()):
            if variable.startswith(self.variable_prefixes) and not value.strip():
                os.environ.pop(variable, None)
        normalize_proxies()
        if not ENDPOINT.fullmatch(self.endpoint()):
            message = f"{redact(self.endpoint())!r} is not a valid endpoint for {self.title}."
            raise usage_error(message, "Write it without a login, and check the region or the account.")
        return BucketClient(
            self.title, self.endpoint(), self.scheme, self.open_bucket, self.credential_advice
        )

    def cache(self, home: Path) -> BlobCache:
        return BlobCache(home / "stores" / self.name)

    def client_options(self) -> "ClientConfig":
        """Only a pause ends a request: a part of a large file may take long on a slow line."""
        return {
            "allow_http": self.endpoint().startswith("http://"),
            "connect_timeout": f"{TIMEOUT}s",
            "read_timeout": f"{TIMEOUT}s",
            "timeout": "1day",
        }
