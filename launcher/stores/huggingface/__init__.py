"""The Hugging Face Hub, and its mirrors."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from launcher.config import FORMS
from launcher.errors import StokerError, usage_error
from launcher.stores.huggingface.hub_cache import HubCache, hub_cache
from launcher.stores.model_store import AccessToken, Reference
from launcher.stores.remote_store import RemoteStore
from launcher.stores.store_client import StoreClient

HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.A)
PAGE = re.compile(
    r"/(?P<repo>.+?)(?::(?P<type>\w+))?(?:/(?:tree|blob|resolve)/(?P<revision>[^/]+)(?P<file>/.*)?)?/?"
)


class HuggingFaceStore(RemoteStore):
    name = "hub"
    title = "the Hub"
    offline_switches = "--offline and HF_HUB_OFFLINE"
    variable_prefixes = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_")
    token = AccessToken("hf-token", ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"), "HF_TOKEN_PATH")

    def resolve(self, text: str, revision: str | None) -> Reference | None:
        if "://" in text or text.lower().startswith(tuple(f"{host}/" for host in HOSTS)):
            return self._resolve_url(text, revision)
        repo, _, variant = text.strip().rstrip("/").partition(":")
        if not REPO_ID.fullmatch(repo) or repo.lower().endswith(".gguf"):
            return None
        return Reference(self, text, repo, revision, variant or None)

    def connect(self) -> StoreClient:
        from launcher.stores.huggingface.hub_client import ENDPOINT, HubClient

        return HubClient(self.title, ENDPOINT)

    def cache(self, home: Path) -> HubCache:
        return HubCache(hub_cache())

    def is_offline(self) -> bool:
        value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
        return value.upper() in ("1", "ON", "YES", "TRUE")

    def service_variables(self) -> dict[str, str]:
        return {"HF_HUB_CACHE": str(hub_cache())}

    def _resolve_url(self, text: str, revision: str | None) -> Reference:
        try:
            url = urlsplit(text if "://" in text else f"https://{text}")
        except ValueError as error:
            raise StokerError("model-not-found", f"{text} is not a valid URL.", FORMS) from error
        mirror = urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc or None
        if url.netloc.lower() not in (*HOSTS, mirror):
            fix = f"If that is a mirror of the Hub, set HF_ENDPOINT={url.scheme}://{url.netloc}."
            raise StokerError("model-not-found", f"{text} is not on the Hub.", f"{fix} Otherwise: {FORMS}")
        page = PAGE.fullmatch(url.path)
        if not page or not REPO_ID.fullmatch(page["repo"]):
            raise StokerError("model-not-found", f"{text} is not a model's page.", FORMS)
        in_url = page["revision"] and unquote(page["revision"])
        if revision and in_url and revision != in_url:
            message = f"The URL names revision {in_url}, and --revision names {revision}."
            raise usage_error(message, "Give one.")
        file = unquote(page["file"] or "").lstrip("/")
        variant = file if file.lower().endswith(".gguf") else page["type"]
        return Reference(self, text, page["repo"], revision or in_url, variant)
