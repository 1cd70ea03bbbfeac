"""The Hugging Face Hub, and its mirrors."""

import re
from pathlib import Path
from urllib.parse import unquote

from launcher.config import FORMS
from launcher.credentials import redact
from launcher.errors import StokerError
from launcher.stores.huggingface.hub_cache import HubCache, hub_cache
from launcher.stores.model_store import AccessToken, Reference, first_given, given_variables, is_true
from launcher.stores.names import REPO_ID, one_revision, split_url, with_scheme
from launcher.stores.remote_store import RemoteStore
from launcher.stores.store_client import StoreClient

HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
ENDPOINT = "https://huggingface.co"
SHORT_SCHEME = re.compile(r"^hf://", re.I)  # as the `hf` command and KServe write it
PAGE = re.compile(
    r"/(?P<repo>.+?)(?::(?P<tag>.+?))?(?:/(?:tree|blob|resolve)/(?P<revision>[^/]+)(?P<file>/.*)?)?/?"
)


class HuggingFaceStore(RemoteStore):
    name = "hub"
    title = "the Hub"
    offline_switches = "--offline and HF_HUB_OFFLINE"
    variable_prefixes = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_")
    tokens = (AccessToken("hf-token", ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"), "HF_TOKEN_PATH"),)

    def resolve(self, text: str, revision: str | None) -> Reference | None:
        if "://" in text or text.lower().startswith(tuple(f"{host}/" for host in HOSTS)):
            return self._resolve_url(text, revision)
        repo, _, variant = text.strip().rstrip("/").partition(":")
        if not REPO_ID.fullmatch(repo) or repo.lower().endswith(".gguf"):
            return None
        return Reference(self, text, repo, revision, variant or None)

    def connect(self) -> StoreClient:
        from launcher.stores.huggingface.hub_client import HubClient

        return HubClient(self.title, _endpoint(), ENDPOINT)

    def cache(self, home: Path) -> HubCache:
        return HubCache(hub_cache())

    def is_offline(self) -> bool:
        return is_true("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")

    def service_variables(self) -> dict[str, str]:
        return {"HF_HUB_CACHE": str(hub_cache())}

    def pod_variables(self, has_identity: bool) -> dict[str, str]:
        return given_variables("HF_ENDPOINT")

    def _resolve_url(self, text: str, revision: str | None) -> Reference:
        url = split_url(SHORT_SCHEME.sub(f"{ENDPOINT}/", text.strip()))
        mirror = split_url(redact(_endpoint()))
        if url.netloc.lower() not in (*HOSTS, mirror.netloc):
            fix = FORMS
            if url.scheme in ("http", "https"):
                setting = f"HF_ENDPOINT={url.scheme}://{url.netloc}"
                fix = f"If that is a mirror of the Hub, set {setting}. Otherwise: {FORMS}"
            raise StokerError("model-not-found", f"{text} is not on the Hub.", fix)
        page = PAGE.fullmatch(url.path)
        if not page or not REPO_ID.fullmatch(page["repo"]):
            raise StokerError("model-not-found", f"{text} is not a model's page.", FORMS)
        file = unquote(page["file"] or "").lstrip("/")
        variant = file if file.lower().endswith(".gguf") else page["tag"]
        return Reference(self, text, page["repo"], one_revision(revision, page["revision"]), variant)


def _endpoint() -> str:
    return with_scheme(first_given("HF_ENDPOINT") or ENDPOINT).rstrip("/")
