"""Requests to the Hub or a mirror, and what each of its refusals means."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import httpx2 as httpx
from huggingface_hub import errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from launcher.credentials import redact
from launcher.errors import StokerError
from launcher.models.origin import RemoteFile, Snapshot
from launcher.stores.http_client import HttpClient, same_origin
from launcher.stores.huggingface.hub_cache import describe_blob
from launcher.stores.store_client import RangeReply

MOST_LISTED = 30
OTHER_RUNTIMES = {"mlx", "onnx", "openvino", "coreml", "exl2", "exl3", "mlc-llm"}  # as the Hub's tags
TOKEN_ADVICE = "set HF_TOKEN to a token that may read it"


@dataclass
class HubClient(HttpClient):
    upstream: str  # the Hub itself, which a mirror may redirect to
    fix_for_outage = (
        "Check the network and HTTPS_PROXY, set HF_ENDPOINT to a mirror, or give a model's folder. "
        "Many models are on ModelScope too: write modelscope://OWNER/NAME, or add --hub modelscope."
    )

    def list_files(self, name: str, branch: str) -> tuple[str, dict[str, RemoteFile]]:
        model = f"{self.endpoint}/api/models/{name}"
        quoted = quote(branch, safe="")
        with self.get(f"{model}/revision/{quoted}?expand=sha", name, branch) as reply:
            commit = str(json.loads(reply.read())["sha"])
        # By branch, since some mirrors list a commit only in part, or not at all.
        # If the branch moves between the two requests, the download's hash check notices.
        tree = f"{model}/tree/{quoted}"
        files: dict[str, RemoteFile] = {}
        query: str | None = "recursive=true&expand=false"
        while query:
            with self.get(f"{tree}?{query}", name, branch) as reply:
                files.update(_files_in(json.loads(reply.read())))
                # A mirror's link to the next page may name the Hub itself, so only its query is taken.
                next_page = reply.links.get("next")
                query = httpx.URL(next_page["url"]).query.decode() if next_page else None
        return commit, files

    def read_range(
        self, snapshot: Snapshot, path: str, span: range | None
    ) -> AbstractContextManager[RangeReply]:
        url = f"{self.endpoint}/{snapshot.name}/resolve/{quote(snapshot.revision, safe='')}/{quote(path)}"
        return self.get_range(url, snapshot.name, snapshot.revision, span)

    def find_quantizations(self, name: str, owner: str | None) -> list[str]:
        query = {"filter": f"base_model:quantized:{name}"}
        if owner:
            query["author"] = owner
        return self._search(query, name)

    def find_models(self, words: str) -> list[str]:
        return self._search({"search": words}, words)

    def _search(self, terms: Mapping[str, str], name: str) -> list[str]:
        query = {**terms, "sort": "downloads", "limit": MOST_LISTED}
        with self.get(f"{self.endpoint}/api/models?{urlencode(query)}", name, "main") as reply:
            listed = json.loads(reply.read())
            return [entry["id"] for entry in listed if not OTHER_RUNTIMES & set(entry.get("tags") or ())]

    def credentials(self) -> Mapping[str, str]:
        return build_hf_headers()

    def is_own(self, url: httpx.URL) -> bool:
        return super().is_own(url) or same_origin(url, httpx.URL(self.upstream))

    def check(self, reply: httpx.Response, name: str, revision: str) -> None:
        try:
            hf_raise_for_status(reply)
        except errors.GatedRepoError as error:
            fix = f"Accept its terms at {redact(self.endpoint)}/{name}, and {TOKEN_ADVICE}."
            raise StokerError("model-gated", f"{name} is gated.", fix) from error
        except errors.RevisionNotFoundError as error:
            fix = "Give --revision a branch, tag or commit that exists."
            raise StokerError("model-not-found", f"{name} has no revision {revision}.", fix) from error
        except errors.HfHubHTTPError as error:
            if reply.status_code in (400, 401, 403, 404):
                raise _not_found(name, revision, reply.status_code) from error
            if reply.status_code == 429:
                limit = parse_ratelimit_headers(reply.headers)  # The Hub sends this in place of Retry-After.
                pause = limit.reset_in_seconds if limit and not limit.remaining else 0
                fix = "Try again later, or set HF_TOKEN, which raises the limit."
                raise self.failure(reply, fix, pause) from error


def _files_in(page: list[dict[str, Any]]) -> Iterator[tuple[str, RemoteFile]]:
    for entry in page:
        if entry["type"] != "file":
            continue
        blob = (entry.get("lfs") or entry).get("oid")
        if not blob:
            raise ValueError(f"it lists {entry['path']} without a checksum")
        yield entry["path"], describe_blob(int(entry["size"]), blob)


def _not_found(repo: str, revision: str, status: int) -> StokerError:
    wanted = "model" if revision == "main" else f"model at revision {revision}"
    message = f"There is no folder {repo} here, and the Hub shows no such {wanted} (it answered {status})."
    return StokerError(
        "model-not-found", message, f"Check the spelling. If the model is private, {TOKEN_ADVICE}."
    )
