"""Requests to ModelScope, and what each of its refusals means."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urlencode

import httpx2 as httpx

from launcher.credentials import redact
from launcher.errors import StokerError
from launcher.models.model_files import HEADER_LIMIT
from launcher.models.origin import RemoteFile, Snapshot, owner_of
from launcher.stores.blob_cache import SHA256, holds_weights
from launcher.stores.http_client import HttpClient
from launcher.stores.modelscope.login import COOKIE, find_token
from launcher.stores.modelscope.modelscope_cache import DEFAULT_BRANCH
from launcher.stores.names import branch_of, pin
from launcher.stores.store_client import RangeReply, StoreUnavailable

LONGEST_LISTING = 3000  # entries; the rest is left out without notice
LISTING_ATTEMPTS = 3  # A listing is sometimes denied by mistake.
MOST_FOUND = 30
QUANTIZATION = r"(?:[-_.](?:gguf|awq|gptq|fp8|int[48]|[48]bits?|w[48]a(?:8|16)|dynamic|bnb))+"
TOKEN_ADVICE = "set MODELSCOPE_API_TOKEN to a token that may read it"


class ModelScopeClient(HttpClient):
    fix_for_outage = "Check the network, HTTPS_PROXY and MODELSCOPE_ENDPOINT, or give a model's folder."

    def list_files(self, name: str, branch: str) -> tuple[str, dict[str, RemoteFile]]:
        files = {}
        for entry in self._walk(name, branch_of(branch), ""):
            path = str(entry.get("Path"))
            checksum = str(entry.get("Sha256")).lower()
            if not SHA256.fullmatch(checksum) or not isinstance(entry.get("Size"), int):
                raise StoreUnavailable(self, f"it lists {path} without a checksum or a size", "never")
            is_large = holds_weights(path) or entry["Size"] > HEADER_LIMIT
            files[path] = RemoteFile(entry["Size"], checksum, "sha256", is_large)
        if not files:
            raise _not_found(name, branch_of(branch), "it lists no files")
        return pin(name, branch, files), files

    def read_range(
        self, snapshot: Snapshot, path: str, span: range | None
    ) -> AbstractContextManager[RangeReply]:
        """Read from the branch. If that has moved since it was listed, the download's hash check notices."""
        branch = branch_of(snapshot.revision)
        query = urlencode({"Revision": branch, "FilePath": path})
        return self.get_range(f"{self._url(snapshot.name)}/repo?{query}", snapshot.name, branch, span)

    def find_quantizations(self, name: str, owner: str | None) -> list[str]:
        """A search cannot ask for a model's copies, so they are known by their names, such as NAME-GGUF."""
        model = name.partition("/")[2]
        query = {"search": model, "sort": "downloads", "page_number": 1, "page_size": MOST_FOUND}
        if owner:
            query["owner"] = owner
        copy = re.compile(rf"[^/]+/({re.escape(owner_of(name))}[_.])?{re.escape(model)}{QUANTIZATION}", re.I)
        with self.get(f"{self.endpoint}/openapi/v1/models?{urlencode(query)}", name, DEFAULT_BRANCH) as reply:
            found = json.loads(reply.read())["data"]["models"]
            return [entry["id"] for entry in found if copy.fullmatch(entry["id"])]

    def credentials(self) -> Mapping[str, str]:
        token = find_token()
        if not token:
            return {}
        # Older routes read the cookie.
        return {"Authorization": f"Bearer {token}", "Cookie": f"{COOKIE}={token}"}

    def check(self, reply: httpx.Response, name: str, revision: str) -> None:
        status = reply.status_code
        if status in (401, 403):
            fix = f"Ask for access at {redact(self.endpoint)}/models/{name}, and {TOKEN_ADVICE}."
            raise StokerError(
                "model-gated", f"ModelScope denies access to {name} (it answered {status}).", fix
            )
        if status in (400, 404):
            raise _not_found(name, revision, f"it answered {status}")

    def _url(self, name: str) -> str:
        return f"{self.endpoint}/api/v1/models/{name}"

    def _walk(self, name: str, branch: str, folder: str) -> Iterator[dict[str, Any]]:
        """The files under a folder. If their listing may have been cut, each subfolder is listed too."""
        entries = self._list(name, branch, folder, is_recursive=True)
        is_cut = len(entries) >= LONGEST_LISTING
        if is_cut:
            entries = self._list(name, branch, folder, is_recursive=False)
        if len(entries) >= LONGEST_LISTING and not folder:
            message = f"{name} has more files in one folder than the {LONGEST_LISTING} that ModelScope lists."
            raise StokerError("weights-missing", message, "Clone it with git, and serve that folder.")
        for entry in entries:
            if entry.get("Type") != "tree":
                yield entry
            elif is_cut and entry.get("Path") != folder:
                yield from self._walk(name, branch, str(entry.get("Path")))

    def _list(self, name: str, branch: str, folder: str, is_recursive: bool) -> list[dict[str, Any]]:
        query = {"Revision": branch, "Recursive": str(is_recursive)}
        if folder:
            query["Root"] = folder
        url = f"{self._url(name)}/repo/files?{urlencode(query)}"
        for _ in range(LISTING_ATTEMPTS - 1):
            try:
                return self._entries_at(url, name, branch)
            except StokerError as error:
                if error.cause != "model-gated":
                    raise
        return self._entries_at(url, name, branch)

    def _entries_at(self, url: str, name: str, branch: str) -> list[dict[str, Any]]:
        with self.get(url, name, branch) as reply:
            envelope = json.loads(reply.read())
            if envelope.get("Success") is False or envelope.get("Code", 200) != 200:  # even with status 200
                raise _not_found(name, branch, f"it says: {redact(str(envelope.get('Message'))):.200}")
            return [dict(entry) for entry in envelope["Data"]["Files"] or ()]


def _not_found(name: str, revision: str, reason: str) -> StokerError:
    wanted = name if revision == DEFAULT_BRANCH else f"{name} at revision {revision}"
    fix = f"Check the name, which may differ from Hugging Face's. If it is private, {TOKEN_ADVICE}."
    if revision == "main":
        fix = f"Leave --revision out: the default branch there is {DEFAULT_BRANCH}."
    return StokerError("model-not-found", f"ModelScope shows no model {wanted} ({reason}).", fix)
