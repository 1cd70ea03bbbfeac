"""Object storage: the usual credentials, the hashes that it has, and its layouts. The servers are real."""

import base64
import json
import shlex
import ssl
from pathlib import Path

import pytest
from support.commands import in_process, run
from support.loopback import Loopback, LoopbackHandler
from support.models import with_random_weights, write_embedder, write_gguf, write_model
from support.object_servers import (
    ACCOUNT,
    ACCOUNT_KEY,
    KEY_ID,
    PRIVATE,
    PUBLIC,
    SECRET_KEY,
    shared_access_signature,
)
from support.remote_stores import on, set_variables
from support.rigs import sh

from launcher.errors import StokerError
from launcher.stores.table import parse_reference

WEIGHTS = "model.safetensors"
ONE_ENGINE = ("--backend", "transformers")
FAR_FUTURE = "2999-01-01T00:00:00Z"


@pytest.fixture
def address(remote, tmp_path, monkeypatch):
    """A private model, and a user who has not given any credentials yet."""
    for name in remote.credentials:
        monkeypatch.setenv(name, "")  # as Compose passes a variable that is not set
    return remote.publish("tiny", with_random_weights(write_model(tmp_path / "tiny"), 2))


class Issuer(Loopback):
    """Stands in for a cloud's service that hands out credentials."""

    def __init__(self, document):
        super().__init__(IssuerHandler)
        self.document = document
        self.bodies = []


class IssuerHandler(LoopbackHandler):
    def answer(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        if isinstance(self.server.document, bytes):
            return self.reply(200, self.server.document)
        if self.path.endswith(("/api/token", "/security-credentials/")):  # EC2's session, and the role's name
            return self.reply(200, b"word")
        return self.reply_json(200, self.server.document)

    do_POST = do_PUT = LoopbackHandler.do_GET


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def assert_plans(address):
    answer = in_process("plan", address, *ONE_ENGINE)
    assert answer["ok"], answer


@on("s3", "gs", "az")
def test_without_credentials_it_asks_no_metadata_service_and_says_what_to_set(address, monkeypatch):
    with Issuer({}) as metadata:
        # These are obstore's own names for the addresses, which it would ask unbidden.
        host = metadata.url.removeprefix("http://")
        set_variables(monkeypatch, {"AWS_METADATA_ENDPOINT": metadata.url, "GCE_METADATA_IP": host})
        store = parse_reference(address).store
        assert store.connect().open_bucket(PRIVATE).is_anonymous  # Before any request can be made.
        error = in_process("plan", address)["error"]
    assert ("without credentials" in error["message"], error["fix"]) == (True, store.credential_advice)
    assert metadata.requests == []


@on("s3")
def test_a_public_bucket_needs_no_credentials(address, seaweedfs, tiny):
    seaweedfs.upload(tiny, PUBLIC, "for anyone/tiny+1")
    assert in_process("prepare", f"s3://{PUBLIC}/for anyone/tiny+1/", *ONE_ENGINE)["ok"]


@on("s3")
@pytest.mark.parametrize("kind", ["keys", "credential_process", "sso_session"])
def test_an_aws_profile(remote, address, nobody, monkeypatch, kind):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    printed = json.dumps({"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET_KEY, "Expiration": FAR_FUTURE})
    program = write(
        nobody / "bin/aws", f'#!/bin/sh\necho "$@" > "$0.arguments"\necho {shlex.quote(printed)}\n'
    )
    program.chmod(0o755)
    set_variables(monkeypatch, {"AWS_PROFILE": "work", "PATH": f"{program.parent}:/usr/bin:/bin"})
    line = {
        "keys": "",
        "credential_process": f"credential_process = {program}",
        "sso_session": "sso_session = firm",
    }
    services = f"[services inside]\ns3 =\n  endpoint_url = {remote.server.url}\n"
    write(
        nobody / ".aws/config",
        f"[profile work]\nregion = eu-north-1\nservices = inside\n{line[kind]}\n{services}",
    )
    if kind == "keys":
        write(
            nobody / ".aws/credentials",
            f"[work]\naws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET_KEY}",
        )
    assert parse_reference(address).store.endpoint() == remote.server.url
    assert_plans(address)
    assert "/eu-north-1/s3/" in remote.server.requests[-1][1]["Authorization"]
    if kind == "sso_session":
        asked = Path(f"{program}.arguments").read_text()
        assert asked == "configure export-credentials --format process --profile work\n"
    if kind != "keys":
        write(program, f"#!/bin/sh\necho {SECRET_KEY}; exit 1")
        error = in_process("plan", address)["error"]
        assert ("gives no credentials" in error["message"], SECRET_KEY in str(error)) == (True, False)


@on("s3")
def test_a_broken_aws_profile_is_named_and_not_quoted(address, nobody, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "wrok")
    assert in_process("plan", address)["error"]["message"] == "There is no AWS profile wrok."
    write(nobody / ".aws/credentials", "aws_secret_access_key = sesame")
    error = in_process("plan", address)["error"]
    assert ("not a valid AWS file" in error["message"], "sesame" in str(error)) == (True, False)


@on("s3")
@pytest.mark.parametrize("role", ["pod", "machine"])
def test_an_aws_role(address, nobody, monkeypatch, role):
    issued = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET_KEY, "Token": "", "Expiration": FAR_FUTURE}
    with Issuer(issued) as issuer:
        of_a_pod = {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{issuer.url}/pod",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": write(nobody / "token", "of-the-pod"),
        }
        of_a_machine = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": issuer.url}
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", issuer.url)
        set_variables(monkeypatch, of_a_pod if role == "pod" else of_a_machine)
        assert_plans(address)
    assert issuer.requests[0][0] == ("/pod" if role == "pod" else "/latest/api/token")


@on("s3")
def test_a_web_identity_is_exchanged_at_a_server_with_a_private_certificate(address, nobody, monkeypatch):
    key, certificate = nobody / "key.pem", nobody / "certificate.pem"
    for_loopback = (
        "-subj /CN=sts -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE".split()
    )
    sh(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
        *for_loopback,
    )
    fields = {
        "AccessKeyId": KEY_ID,
        "SecretAccessKey": SECRET_KEY,
        "SessionToken": "",
        "Expiration": FAR_FUTURE,
    }
    reply = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    for element in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
        reply = f"<{element}>{reply}</{element}>"
    issuer = Issuer(reply.encode())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    issuer.socket = context.wrap_socket(issuer.socket, server_side=True)
    variables = {
        "AWS_WEB_IDENTITY_TOKEN_FILE": write(nobody / "token", "of-the-pod"),
        "AWS_ROLE_ARN": "arn:aws:iam::1:role/reader",
        "AWS_ENDPOINT_URL_STS": issuer.url.replace("http", "https"),
        "AWS_METADATA_ENDPOINT": issuer.url,
        "AWS_CA_BUNDLE": certificate,
    }
    set_variables(monkeypatch, variables)
    with issuer:
        assert_plans(address)
        assert "WebIdentityToken=of-the-pod" in issuer.requests[0][0]
    assert "of-the-pod" not in str(in_process("plan", address)["error"])


def test_a_bucket_goes_into_the_hosts_name_if_the_profile_says_so(nobody):
    write(
        nobody / ".aws/config",
        "[default]\nendpoint_url = https://oss.example\ns3 =\n  addressing_style = virtual",
    )
    write(nobody / ".aws/credentials", "[default]\naws_access_key_id = a\naws_secret_access_key = b")
    bucket = parse_reference("s3://models/tiny").store.open_bucket("models")
    assert bucket.head_url("tiny/config.json").startswith("https://models.oss.example/tiny/config.json?")


@on("az")
@pytest.mark.parametrize("variable", ["AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_SECRET_FILE"])
def test_an_azure_identity_is_exchanged_for_the_token_that_is_sent(
    remote, address, nobody, monkeypatch, variable
):
    """Azurite takes no token over HTTP, so this ends at the request."""
    with Issuer({"access_token": "issued", "expires_in": 3600}) as issuer:
        client = {"AZURE_CLIENT_ID": "reader", "AZURE_TENANT_ID": "firm", "AZURE_AUTHORITY_HOST": issuer.url}
        set_variables(monkeypatch, client | {variable: write(nobody / "proof", "of-the-client")})
        in_process("plan", address)
    assert ("of-the-client" in issuer.bodies[0], remote.server.requests[0][1]["Authorization"]) == (
        True,
        "Bearer issued",
    )


@on("gs")
@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT_KEY_FILE"])
def test_a_google_key_signs_the_token_that_is_sent(remote, address, nobody, monkeypatch, variable):
    key = {"type": "service_account", "client_email": "reader@firm.example", "private_key_id": "1"}
    key["private_key"] = sh("openssl", "genrsa", "2048")
    monkeypatch.setenv(variable, str(write(nobody / "key.json", json.dumps(key))))
    assert "with the credentials that were found" in in_process("plan", address)["error"]["message"]
    claims = remote.server.requests[0][1]["Authorization"].split(".")[1]
    assert json.loads(base64.urlsafe_b64decode(f"{claims}=="))["iss"] == "reader@firm.example"


@on("s3", "gs", "az")
def test_a_credential_that_was_copied_badly_is_named_and_not_repeated(remote, tiny, monkeypatch):
    address = remote.publish("tiny", tiny)
    variable = next(iter(remote.credentials))
    monkeypatch.setenv(variable, "sesame\nopen")
    error = in_process("plan", address)["error"]
    assert (variable in error["message"], "sesame" in str(error)) == (True, False)


@on("gs")
@pytest.mark.parametrize("kind", ["workload identity", "gcloud"])
def test_a_google_identity(remote, address, nobody, monkeypatch, kind):
    with Issuer({"access_token": remote.server.bearer, "expires_in": 3600}) as issuer:
        host = issuer.url.removeprefix("http://")
        set_variables(monkeypatch, {"GCE_METADATA_HOST": host, "GCE_METADATA_IP": host})
        if kind == "gcloud":
            write(nobody / ".config/gcloud/application_default_credentials.json", "{sesame")
            error = in_process("plan", address)["error"]
            assert ("cannot be used" in error["message"], "sesame" in str(error)) == (True, False)
        else:
            assert_plans(address)


@on("az")
@pytest.mark.parametrize("kind", ["signature", "key in a string", "signature in a string"])
def test_azures_other_credentials(remote, address, monkeypatch, tmp_path, kind):
    signature = shared_access_signature("rl")
    if kind == "signature":
        monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"?{signature}")
    else:
        secret = (
            f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY}"
            if "key" in kind
            else f"SharedAccessSignature={signature}"
        )
        monkeypatch.setenv(
            "AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={remote.server.url}/{ACCOUNT};{secret};"
        )
        set_variables(monkeypatch, dict.fromkeys(remote.place, ""))
    assert parse_reference(address).store.endpoint() == f"{remote.server.url}/{ACCOUNT}"
    remote.line.corrupt[WEIGHTS] = 1
    assert in_process("prepare", address, *ONE_ENGINE)["ok"]
    assert remote.line.downloaded.count(WEIGHTS) == 2
    remote.server.go_away()
    assert "sig=" not in str(in_process("plan", f"{address}-other")["error"])


@on("s3")
@pytest.mark.parametrize(
    ("upload", "downloads", "is_checked"),
    [("whole", 1, True), ("16 MiB parts", 1, True), ("6 MiB parts", 1, False), ("9 MiB parts", 2, False), ("key", 1, False)],
)  # fmt: skip
def test_a_sound_object_is_never_refused_for_its_etag(remote, tmp_path, upload, downloads, is_checked):
    """In parts of 9 MiB it has as many as in the usual 8, so the guess is wrong."""
    model = with_random_weights(write_model(tmp_path / "tiny"), 39)
    options = (
        {"chunk_size": int(upload.split()[0]) * 2**20} if "parts" in upload else {"use_multipart": False}
    )
    address = remote.publish("tiny", model, **options)
    if upload == "key":
        remote.server.rewrite = lambda headers: headers | {"X-Amz-Server-Side-Encryption": "aws:kms"}
    prepared = run("prepare", address, *ONE_ENGINE, "--json")
    assert Path(prepared.json["path"], WEIGHTS).read_bytes() == (model / WEIGHTS).read_bytes()
    assert (remote.line.downloaded.count(WEIGHTS), "no usable hash" not in prepared.err) == (
        downloads,
        is_checked,
    )


@on("s3", "az")
def test_an_object_that_is_replaced_during_a_download_is_not_mixed_with_the_old_one(remote, tiny, tmp_path):
    reference = parse_reference(remote.publish("tiny", tiny))
    files = reference.store.read(reference, lambda files: files, tmp_path, offline=False)
    remote.publish("tiny", with_random_weights(write_model(tmp_path / "newer"), 1))
    with pytest.raises(StokerError, match="has changed since it was planned"):
        files.start_of(WEIGHTS)


@on("s3")
def test_only_a_models_own_objects_count(remote, tmp_path):
    def revision(address):
        return in_process("plan", address)["model"]["revision"]

    assert (
        in_process("plan", remote.publish("embedder", write_embedder(tmp_path / "embedder")))["task"]
        == "embed"
    )
    trained = write_model(tmp_path / "trained")
    first = revision(remote.publish("trained", trained))
    write_model(trained / "checkpoint-500")
    assert revision(remote.publish("trained", trained)) == first

    (shelf := tmp_path / "shelf").mkdir()
    write_gguf(shelf / "one.gguf", 0.001)
    one = f"{remote.publish('shelf', shelf)}/one.gguf"
    first = revision(one)
    write_gguf(shelf / "two.gguf", 0.002)
    remote.publish("shelf", shelf)
    assert revision(one) == first
    assert in_process("plan", one.replace("one.", "three."))["error"]["cause"] == "model-not-found"


@on("s3")
def test_a_downloaded_model_does_not_stand_in_for_one_that_another_server_lacks(remote, tiny, seaweedfs):
    address = remote.publish("tiny", tiny)
    assert in_process("prepare", address, *ONE_ENGINE)["ok"]
    remote.server.refusals = [("list-type", 404, {})] * 2
    assert in_process("plan", address)["error"]["cause"] == "model-not-found"
    remote.server.refusals = [("list-type", 301, {})]
    assert "AWS_REGION" in in_process("plan", f"{address}-far")["error"]["fix"]


@on("gs", "az")
def test_a_pod_with_a_service_account_gets_its_clouds_identity(remote, tiny):
    address = remote.publish("tiny", tiny)
    answer = in_process(
        "k8s", address, "--profile", "l4", "--image", "stoker:1", "--service-account", "reader"
    )
    template = next(each for each in answer["manifests"] if each["kind"] == "Deployment")["spec"]["template"]
    variables = [each["name"] for each in template["spec"]["initContainers"][0]["env"]]
    assert template["spec"]["serviceAccountName"] == "reader"
    assert ("GCE_METADATA_HOST" in variables) == (remote.name == "gs")
    assert ("azure.workload.identity/use" in template["metadata"]["labels"]) == (remote.name == "az")


def test_a_service_of_another_store_is_not_given_a_clouds_keys(nobody, tiny, monkeypatch):
    set_variables(monkeypatch, {"AWS_SECRET_ACCESS_KEY": "for-other-work", "AWS_REGION": "eu-north-1"})
    assert "AWS_" not in str(in_process("service", tiny))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["s3://"], "s3://BUCKET/FOLDER"),
        (["gs://bucket/../other"], "gs://BUCKET/FOLDER"),
        (["s3://bucket/tiny", "--revision", "main"], "Leave --revision out"),
        (["az://models/tiny"], "AZURE_STORAGE_ACCOUNT"),
        (["s3://bucket/tiny", "--offline"], "serve prepare s3://bucket/tiny"),
    ],
)
def test_what_is_refused_before_any_request(nobody, arguments, said):
    assert said in in_process("plan", *arguments)["error"]["fix"]


@pytest.mark.parametrize(
    "endpoint", ["http://two words", "ftp://files.example", "http://me:sesame@files.example"]
)
def test_an_endpoint_that_cannot_be_used(nobody, monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    message = in_process("plan", "s3://bucket/tiny")["error"]["message"]
    assert ("not a valid endpoint" in message, "sesame" in message) == (True, False)


@pytest.mark.parametrize("tag", [None, "Q4_K_M"])
def test_a_time_in_a_folders_name_is_no_tag(tag):
    found = parse_reference("s3://runs/2026-01-01T10:30:00" + (f":{tag}" if tag else ""))
    assert (found.name, found.variant) == ("runs/2026-01-01T10:30:00", tag)


@pytest.mark.parametrize("text", ["gcs://models/tiny", "https://models.s3.amazonaws.com/tiny"])
def test_another_spelling_of_a_bucket_is_told_the_right_ones(text):
    assert "s3://, gs://, az://" in in_process("plan", text)["error"]["fix"]


@on("s3")
def test_a_folder_of_models_names_them_and_long_names_are_kept(remote, tmp_path):
    name = "微调" * 20
    with_random_weights(write_model(tmp_path / "runs" / name), 2)
    runs = remote.publish("runs", tmp_path / "runs")
    assert f"{runs}/{name}." in in_process("plan", runs)["error"]["fix"]
    assert in_process("prepare", f"{runs}/{name}", *ONE_ENGINE)["ok"]
    assert [model["reference"] for model in in_process("list")["models"]] == [f"{runs}/{name}"]
    assert "is too long" in in_process("plan", f"{runs}/{name * 2}")["error"]["message"]
