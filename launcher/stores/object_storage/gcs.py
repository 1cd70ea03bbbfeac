"""Google Cloud Storage."""

import os

from launcher.stores.model_store import AccessToken, first_given, given_variables
from launcher.stores.object_storage.bucket import Bucket
from launcher.stores.object_storage.bucket_store import NO_RETRIES, BucketStore

ACCOUNT_KEY = AccessToken.held_by("GOOGLE_SERVICE_ACCOUNT_KEY")  # the JSON itself
ACCESS_TOKEN = AccessToken.held_by("GOOGLE_OAUTH_ACCESS_TOKEN", "GOOGLE_BEARER_TOKEN")
ENDPOINT_VARIABLES = ("GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST")
# obstore finds these by itself: a key's file, or the metadata service of GCE and GKE.
CREDENTIAL_VARIABLES = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GCE_METADATA_HOST",
)
GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
METADATA_HOST = "metadata.google.internal"


class GcsStore(BucketStore):
    name = "gs"
    title = "Google Cloud Storage"
    scheme = "gs://"
    variable_prefixes = ("GOOGLE_", "GCE_METADATA_", "STORAGE_EMULATOR_")
    tokens = (ACCOUNT_KEY, ACCESS_TOKEN)
    credential_advice = (
        "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS. "
        f"For the account of a machine or a pod, set GCE_METADATA_HOST={METADATA_HOST}."
    )

    def endpoint(self) -> str:
        url = first_given(*ENDPOINT_VARIABLES) or "https://storage.googleapis.com"
        return (url if "://" in url else f"http://{url}").rstrip("/")  # An emulator is given as HOST:PORT.

    def open_bucket(self, name: str) -> Bucket:
        from obstore import store

        config: store.GCSConfig = {"base_url": self.endpoint()}
        token = ACCESS_TOKEN.read()
        has_login = os.path.isfile(os.path.expanduser(GCLOUD_LOGIN))
        if ACCOUNT_KEY.read():
            config["service_account_key"] = ACCOUNT_KEY.read()
        elif not (token or has_login or given_variables(*CREDENTIAL_VARIABLES)):
            config["skip_signature"] = True

        def given_token() -> "store.GCSCredential":
            return {"token": token, "expires_at": None}

        objects = store.GCSStore(
            name,
            config=config,
            client_options=self.client_options(),
            retry_config=NO_RETRIES,
            credential_provider=given_token if token else None,
        )
        return Bucket(objects, is_anonymous="skip_signature" in config)

    def pod_variables(self, has_identity: bool) -> dict[str, str]:
        identity = {"GCE_METADATA_HOST": METADATA_HOST} if has_identity else {}
        return identity | given_variables(*ENDPOINT_VARIABLES, "GCE_METADATA_HOST")
