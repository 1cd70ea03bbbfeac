"""Amazon S3, and the servers that speak its protocol."""

import os
from pathlib import Path

from launcher.files import read_user_text
from launcher.stores.model_store import AccessToken, first_given, given_variables, is_true
from launcher.stores.names import with_scheme
from launcher.stores.object_storage.aws_profile import has_credentials, profile_credentials, read_profile
from launcher.stores.object_storage.bucket import SIGNATURE_LIFETIME, Bucket
from launcher.stores.object_storage.bucket_store import NO_RETRIES, BucketStore

KEY_ID = AccessToken.held_by("AWS_ACCESS_KEY_ID")
SECRET_KEY = AccessToken.held_by("AWS_SECRET_ACCESS_KEY")
SESSION_TOKEN = AccessToken.held_by("AWS_SESSION_TOKEN")
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# With one of these, obstore asks for the role of an ECS task, an EKS pod or the machine.
ROLE_VARIABLES = (
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
)
DEFAULT_REGION = "us-east-1"
BUCKET_IN_HOST = "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"
CARRIED_TO_A_POD = ("AWS_REQUEST_PAYER", "AWS_EC2_METADATA_DISABLED")


class S3Store(BucketStore):
    name = "s3"
    title = "S3"
    scheme = "s3://"
    variable_prefixes = ("AWS_",)
    tokens = (KEY_ID, SECRET_KEY, SESSION_TOKEN)
    credential_advice = (
        "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
        "For the role of an EC2 machine, set AWS_EC2_METADATA_DISABLED=false."
    )

    def endpoint(self) -> str:
        region = _region() or DEFAULT_REGION
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        return _given_endpoint() or f"https://s3.{region}.{domain}"

    def open_bucket(self, name: str) -> Bucket:
        from obstore import sign, store

        endpoint = self.endpoint()
        is_virtual = _has_bucket_in_host()
        if is_virtual and f"://{name}." not in endpoint:
            endpoint = endpoint.replace("://", f"://{name}.", 1)
        config: store.S3Config = {
            "region": _region() or DEFAULT_REGION,
            "aws_endpoint_url_s3": endpoint,
            "virtual_hosted_style_request": is_virtual,
        }
        provider = None
        if KEY_ID.read() or SECRET_KEY.read():
            config["access_key_id"] = KEY_ID.read()
            config["secret_access_key"] = SECRET_KEY.read()
            if SESSION_TOKEN.read():
                config["session_token"] = SESSION_TOKEN.read()
        elif len(given_variables("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")) == 2:
            pass  # obstore exchanges a web identity by itself.
        elif has_credentials(read_profile()):
            provider = profile_credentials()
        elif not _may_use_a_role():
            config["skip_signature"] = True
        elif metadata := os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            config["metadata_endpoint"] = metadata.rstrip("/")
        options = self.client_options()
        if bundle := os.environ.get("AWS_CA_BUNDLE") or read_profile().get("ca_bundle"):
            options["root_certificate"] = read_user_text(Path(bundle), "certificate bundle")
        objects = store.S3Store(
            name, config=config, client_options=options, retry_config=NO_RETRIES, credential_provider=provider
        )
        if "skip_signature" in config:
            return Bucket(objects, is_anonymous=True)

        def head_url(key: str) -> str:
            """The headers say whether the object is encrypted with a key, which makes its ETag no hash."""
            return sign(objects, "HEAD", key, SIGNATURE_LIFETIME)

        return Bucket(objects, is_anonymous=False, head_url=head_url)

    def pod_variables(self, has_identity: bool) -> dict[str, str]:
        place = {"AWS_ENDPOINT_URL": _given_endpoint(), "AWS_REGION": _region()}
        if _has_bucket_in_host():
            place[BUCKET_IN_HOST] = "true"
        return {name: value for name, value in place.items() if value} | given_variables(*CARRIED_TO_A_POD)


def _given_endpoint() -> str:
    given = first_given(*ENDPOINT_VARIABLES) or read_profile().get("endpoint_url", "")
    return given and with_scheme(given).rstrip("/")


def _region() -> str:
    return first_given("AWS_REGION", "AWS_DEFAULT_REGION") or read_profile().get("region", "")


def _has_bucket_in_host() -> bool:
    """Some servers, such as Alibaba's and Tencent's, take a bucket's name only there."""
    return is_true(BUCKET_IN_HOST) or read_profile().get("addressing_style") == "virtual"


def _may_use_a_role() -> bool:
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false":
        return True
    given = set(given_variables(*ROLE_VARIABLES))
    if is_true("AWS_EC2_METADATA_DISABLED"):
        given.discard("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    if not os.environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"):  # obstore would ask the machine instead.
        given.discard("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    return bool(given)
