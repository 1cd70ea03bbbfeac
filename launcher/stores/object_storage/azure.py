"""Azure Blob Storage."""

import os
import shutil
from types import MappingProxyType
from urllib.parse import quote

from launcher.errors import usage_error
from launcher.stores.model_store import AccessToken, first_given, given_variables, is_true
from launcher.stores.names import with_scheme
from launcher.stores.object_storage.bucket import SIGNATURE_LIFETIME, Bucket
from launcher.stores.object_storage.bucket_store import NO_RETRIES, BucketStore

CONNECTION_STRING = AccessToken.held_by("AZURE_STORAGE_CONNECTION_STRING")
ACCOUNT_KEY = AccessToken.held_by(
    "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCESS_KEY"
)
SAS_TOKEN = AccessToken.held_by("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY")
CLIENT_SECRET = AccessToken.held_by("AZURE_CLIENT_SECRET")
IDENTITY_VARIABLES = ("AZURE_CLIENT_ID", "AZURE_TENANT_ID")
AZURE_LOGIN = "~/.azure/azureProfile.json"


class AzureStore(BucketStore):
    name = "az"
    title = "Azure Blob Storage"
    scheme = "az://"
    variable_prefixes = ("AZURE_",)
    tokens = (CONNECTION_STRING, ACCOUNT_KEY, SAS_TOKEN, CLIENT_SECRET)
    identity_labels = MappingProxyType({"azure.workload.identity/use": "true"})
    credential_advice = (
        "Run `az login`, or set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or "
        "AZURE_STORAGE_CONNECTION_STRING. "
        "For a machine's managed identity, set AZURE_CREDENTIAL_TYPE=managed_identity."
    )

    def endpoint(self) -> str:
        suffix = _connection().get("endpointsuffix", "core.windows.net")
        url = first_given("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT") or _connection().get("blobendpoint")
        return with_scheme(url or f"{_account()}.blob.{suffix}").rstrip("/")

    def open_bucket(self, name: str) -> Bucket:
        from obstore import sign, store

        config: store.AzureConfig = {"account_name": _account(), "endpoint": self.endpoint()}
        has_client = len(given_variables(*IDENTITY_VARIABLES)) == len(IDENTITY_VARIABLES)
        if key := ACCOUNT_KEY.read() or _connection().get("accountkey"):
            config["account_key"] = key
        elif _signature():
            config["sas_key"] = _signature()
        elif has_client and CLIENT_SECRET.read():
            config["client_secret"] = CLIENT_SECRET.read()
        elif _obstore_finds_credentials(has_client):
            pass
        elif shutil.which("az") and os.path.isfile(os.path.expanduser(AZURE_LOGIN)):
            config["use_azure_cli"] = True
        else:
            config["skip_signature"] = True
        objects = store.AzureStore(
            name, config=config, client_options=self.client_options(), retry_config=NO_RETRIES
        )
        is_anonymous = "skip_signature" in config

        def head_url(key: str) -> str:
            """An ETag here is no hash, but the headers have the MD5 that the uploader gave."""
            if is_anonymous or "sas_key" in config:
                return f"{self.endpoint()}/{name}/{quote(key)}?{_signature()}"
            return sign(objects, "GET", key, SIGNATURE_LIFETIME)  # The right to read covers HEAD.

        return Bucket(objects, is_anonymous, head_url)

    def pod_variables(self, has_identity: bool) -> dict[str, str]:
        place = {"AZURE_STORAGE_ACCOUNT_NAME": _account(), "AZURE_STORAGE_ENDPOINT": self.endpoint()}
        if has_identity:  # The cluster gives the pod its client's variables.
            return place
        return place | given_variables(*IDENTITY_VARIABLES, "AZURE_CREDENTIAL_TYPE")


def _connection() -> dict[str, str]:
    pairs = (part.partition("=") for part in CONNECTION_STRING.read().split(";"))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _account() -> str:
    given = first_given("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    host = _connection().get("blobendpoint", "").split("://")[-1]
    account = given or _connection().get("accountname") or host.partition(".")[0]
    if not account:
        fix = "Set AZURE_STORAGE_ACCOUNT, or AZURE_STORAGE_CONNECTION_STRING."
        raise usage_error("An az:// address names a container, and no storage account is given.", fix)
    return account


def _signature() -> str:
    return (SAS_TOKEN.read() or _connection().get("sharedaccesssignature", "")).removeprefix("?")


def _obstore_finds_credentials(has_client: bool) -> bool:
    """Whether there is a workload identity, a bearer token, or a wish for the CLI or a managed identity."""
    if has_client and os.environ.get("AZURE_FEDERATED_TOKEN_FILE"):
        return True
    is_chosen = os.environ.get("AZURE_CREDENTIAL_TYPE", "auto") != "auto" or is_true("AZURE_USE_AZURE_CLI")
    return is_chosen or bool(first_given("AZURE_STORAGE_TOKEN", "AZURE_MSI_ENDPOINT", "IDENTITY_ENDPOINT"))
