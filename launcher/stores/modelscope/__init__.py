"""ModelScope, the hub that can be reached from China, and its international site."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qs, unquote

from launcher.credentials import redact
from launcher.errors import StokerError
from launcher.files import absolute_path
from launcher.stores.model_store import Reference, first_given, given_variables, is_true
from launcher.stores.modelscope.login import TOKEN
from launcher.stores.modelscope.modelscope_cache import DEFAULT_BRANCH, ModelScopeCache
from launcher.stores.names import REPO_ID, one_revision, split_url, with_scheme
from launcher.stores.remote_store import RemoteStore
from launcher.stores.store_client import StoreClient

CHINESE_SITE = "https://modelscope.cn"
INTERNATIONAL_SITE = "https://www.modelscope.ai"
ENDPOINT_VARIABLES = ("MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN")
PREFERS_INTERNATIONAL = "MODELSCOPE_PREFER_AI_SITE"
# Git and Ollama leave /models out.
PAGE = re.compile(
    r"(?:/models)?/(?!(?:models|datasets|studios|collections|organization|profile)/)"
    r"(?P<repo>[^/]+/[^/:]+?)(?:\.git)?"
    r"(?::(?P<tag>.+)|/(?:file/view|resolve|tree)/(?P<revision>[^/]+)/?(?P<file>.*)"
    r"|/(?P<bare_file>.+\.gguf)|/[a-z]*/?)?"
)
FORMS = "Write modelscope://OWNER/NAME, or give the address of the model's page."


class ModelScopeStore(RemoteStore):
    name = "modelscope"
    title = "ModelScope"
    scheme = "modelscope://"
    default_branch = DEFAULT_BRANCH
    variable_prefixes = ("MODELSCOPE_",)
    tokens = (TOKEN,)

    def resolve(self, text: str, revision: str | None) -> Reference | None:
        address = text.strip()
        if self._has_page(address):
            url = split_url(address)
            path = url.path
            if named := parse_qs(url.query).get("fileName"):  # as a file's page has it
                path = f"{path.rstrip('/')}/{named[0]}"
        elif address.lower().startswith(self.scheme):
            path = "/models/" + address[len(self.scheme) :]
        else:
            return None
        page = PAGE.fullmatch(path)
        if not page or not REPO_ID.fullmatch(page["repo"]):
            raise StokerError("model-not-found", f"{text} does not name a model on ModelScope.", FORMS)
        file = unquote(page["file"] or page["bare_file"] or "")
        variant = file if file.lower().endswith(".gguf") else page["tag"]
        return Reference(self, text, page["repo"], one_revision(revision, page["revision"]), variant)

    def connect(self) -> StoreClient:
        from launcher.stores.modelscope.modelscope_client import ModelScopeClient

        return ModelScopeClient(self.title, _given_endpoint() or self._site())

    def cache(self, home: Path) -> ModelScopeCache:
        """Downloads go to MODELSCOPE_CACHE if that is set, since it usually names a larger disk."""
        given = os.environ.get("MODELSCOPE_CACHE")
        theirs = absolute_path(given or "~/.cache/modelscope")
        ours = theirs / "stoker" if given else home / "stores"
        return ModelScopeCache(ours / self.name, theirs)

    def pod_variables(self, has_identity: bool) -> dict[str, str]:
        return given_variables(*ENDPOINT_VARIABLES, PREFERS_INTERNATIONAL)

    def _site(self) -> str:
        return INTERNATIONAL_SITE if is_true(PREFERS_INTERNATIONAL) else CHINESE_SITE

    def _has_page(self, address: str) -> bool:
        sites = (CHINESE_SITE, redact(_given_endpoint()) or CHINESE_SITE)
        return _host_of(address) in map(_host_of, sites)


class InternationalStore(ModelScopeStore):
    """The models that are named by their page on the international site. The other may not have them."""

    name = "modelscope-ai"
    scheme = f"{INTERNATIONAL_SITE}/models/"

    def list_models(self, home: Path) -> Iterator[Reference]:
        """ModelScope's own cache does not say which site a model came from, so the other store lists that."""
        cache = self.cache(home)
        return (each for each in super().list_models(home) if cache.model_folder(each.name).exists())

    def _site(self) -> str:
        return INTERNATIONAL_SITE

    def _has_page(self, address: str) -> bool:
        return _host_of(address) == _host_of(INTERNATIONAL_SITE)


def _given_endpoint() -> str:
    given = first_given(*ENDPOINT_VARIABLES)
    return given and with_scheme(given).rstrip("/")


def _host_of(address: str) -> str:
    return address.split("://")[-1].partition("/")[0].lower().removeprefix("www.")
