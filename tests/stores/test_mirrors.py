"""Mirrors of Hugging Face, proxies, and the names and the cache that other programs write."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from support.commands import eventually, in_process, run
from support.hub import FakeHub
from support.loopback import FileHost
from support.models import overwrite, with_random_weights, write_gguf, write_model
from support.object_servers import free_ports, running
from support.remote_stores import on, set_variables
from support.rigs import require_rig

import launcher
from launcher.stores import huggingface
from launcher.stores.table import parse_reference

WEIGHTS = "model.safetensors"
PREPARE = ("prepare", "org/tiny", "--backend", "transformers")
slow = pytest.mark.slow


@pytest.fixture
def model(hub, nobody, tmp_path, monkeypatch):
    set_variables(monkeypatch, hub.env | {"HF_TOKEN": "hf_private_token"})
    hub.repos["org/tiny"] = with_random_weights(write_model(tmp_path / "tiny"), 2)
    hub.tokens["org/tiny"] = "hf_private_token"
    return tmp_path / "tiny"


@pytest.fixture
def upstream(hub, model, tmp_path, monkeypatch):
    """It takes the place of huggingface.co, behind the mirror."""
    with FakeHub(tmp_path) as upstream:
        upstream.repos, upstream.tokens = hub.repos, hub.tokens
        monkeypatch.setattr(huggingface, "ENDPOINT", upstream.url)
        yield upstream


def assert_prepared(model):
    answer = in_process(*PREPARE)
    assert answer["ok"], answer
    assert Path(answer["path"], WEIGHTS).read_bytes() == (model / WEIGHTS).read_bytes()
    return Path(answer["path"])


def test_a_listing_stays_on_the_mirror_whose_next_page_names_the_hub(hub, upstream):
    hub.page_size, hub.next_page_at = 1, upstream.url
    assert (in_process("plan", "org/tiny")["ok"], upstream.requests) == (True, [])
    assert sum("cursor=" in path for path, _ in hub.requests) == 3


def test_a_redirect_back_to_the_hub_keeps_the_token_and_names_the_hub_if_that_fails(hub, upstream):
    hub.redirects_to = upstream.url
    assert in_process("plan", "org/tiny")["ok"]
    upstream.go_away()
    error = in_process("plan", "org/tiny")["error"]
    assert f"redirects to {upstream.url.removeprefix('http://')}, which fails" in error["message"]
    assert "modelscope://" in error["fix"]


@slow
def test_weights_on_another_host_come_without_the_token_also_after_an_address_expired(hub, model, home):
    with FileHost() as hub.file_host:
        assert in_process("plan", "org/tiny")["ok"]
        plans_requests = len(hub.file_host.requests)
        expire = hub.file_host.address_of

        def address_of(file):
            is_first_download = len(hub.file_host.requests) == 2 * plans_requests
            return expire(file) + "-expired" * is_first_download

        hub.file_host.address_of = address_of
        assert_prepared(model)
        assert any("-expired" in path for path, _ in hub.file_host.requests)
        assert not any(headers["Authorization"] for _, headers in hub.file_host.requests)
    hub.repos["org/other"] = model
    message = in_process("plan", "org/other")["error"]["message"]
    assert (f":{hub.file_host.server_port}, which fails" in message, "auth_key" in message) == (True, False)


@slow
def test_without_a_length_a_reply_that_is_cut_off_is_still_noticed(hub, model):
    hub.states_length, hub.cut_after = False, 2**19
    assert_prepared(model)
    assert hub.downloaded.count(WEIGHTS) > 1


@slow
def test_a_blob_that_the_hubs_client_shares_between_models_is_sound_until_it_is_damaged(hub, model):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    link = assert_prepared(model) / WEIGHTS
    blob = link.parent / link.readlink()
    publish_blob_to_shared_store(
        blob_path=Path(os.path.normpath(blob)),
        xet_hash="e" * 64,
        cache_dir=hub.env["HF_HUB_CACHE"],
        expected_size=blob.stat().st_size,
    )
    assert link.resolve().name == "e" * 64
    os.utime(link)  # Stoker has not verified what another program fetched.
    assert in_process(*PREPARE, "--offline")["ok"]
    overwrite(link, 2**20, b"damage")
    assert in_process(*PREPARE, "--offline")["error"]["cause"] == "weights-corrupt"
    assert_prepared(model)


@pytest.fixture
def socks(tmp_path):
    """A real SOCKS proxy with a login. Yields its address, without a scheme, and its log."""
    require_rig("microsocks")
    (port,) = free_ports(1)

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with running(["microsocks", "-i", "127.0.0.1", "-p", port, "-u", "me", "-P", "proxy-password"], tmp_path):
        eventually(listens)
        yield f"me:proxy-password@127.0.0.1:{port}", tmp_path / "log"


@slow
@pytest.mark.only_with_all
@on("hub", "modelscope")
def test_a_download_goes_through_a_socks_proxy(remote, socks, tmp_path, monkeypatch):
    proxy, log = socks
    address = remote.publish("tiny", write_model(tmp_path / "tiny"))
    monkeypatch.setenv("ALL_PROXY", f"socks://{proxy}")
    answer = in_process("prepare", address, "--backend", "transformers")
    assert answer["ok"], answer
    assert log.read_text().count(f":{remote.line.server_port}") == len(remote.line.requests) > 0
    monkeypatch.setenv("ALL_PROXY", f"socks5://{proxy.replace('me:', 'stranger:')}")
    error = in_process("plan", f"{address}-other")["error"]
    assert (error["cause"], "proxy-password" in str(error)) == ("hub-unreachable", False)


@on("s3")
def test_object_storage_asks_for_an_http_proxy_and_never_goes_round_a_socks_one(remote, tiny, monkeypatch):
    address = remote.publish("tiny", tiny)
    monkeypatch.setenv("ALL_PROXY", f"socks://127.0.0.1:{remote.server.server_port}")
    assert ("http:// proxy" in in_process("plan", address)["error"]["fix"], remote.server.requests) == (
        True,
        [],
    )
    monkeypatch.setenv("HTTP_PROXY", remote.server.url)
    assert in_process("plan", address)["ok"]
    assert all(path.startswith("http://") for path, _ in remote.server.requests)


def test_a_socks_proxy_that_is_not_needed_is_no_obstacle(hub, model, monkeypatch):
    set_variables(monkeypatch, {"ALL_PROXY": f"socks://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"})
    assert in_process("plan", "org/tiny")["ok"]
    monkeypatch.setenv("ALL_PROXY", "socks4://me:proxy-password@127.0.0.1:1080")
    error = in_process("plan", "org/tiny")["error"]
    assert ("ALL_PROXY" in error["fix"], "proxy-password" in str(error)) == (True, False)


@slow
def test_the_login_of_an_endpoint_is_sent_and_never_shown(hub, model, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("//", "//me:mirror-password@"))
    hub.repos["org/public"] = model
    hub.refusals = [("/tree/", 503, {})]
    planned = run("plan", f"{hub.url}/org/public", "-v", "--json")
    assert (planned.code, hub.requests[-1][1]["Authorization"].split()[0]) == (0, "Basic")
    shown = [planned.out, planned.err, in_process("plan", "org/tiny"), in_process("service", "org/public")]
    manifests = in_process("k8s", "org/public", "--profile", "l4", "--image", "stoker:1")
    assert '=hf-endpoint=<(printf %s "$HF_ENDPOINT")' in manifests["commands"][-1]
    hub.go_away()
    shown += [manifests, in_process("plan", "org/public"), in_process("doctor")]
    for endpoint in ("me:mirror-password@127.0.0.1:port", "http://me:mirror-password/2@127.0.0.1"):
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        shown += [
            in_process("plan", "org/public"),
            in_process("k8s", model, "--profile", "l4", "--image", "stoker:1"),
        ]
    assert "mirror-password" not in json.dumps(shown)


@pytest.mark.parametrize(
    "arguments",
    [
        ["https://me:sesame@huggingface.co/org/tiny"],
        ["s3://AKIA:sesame@bucket/tiny"],
        ["s3://AKIA:open/sesame@bucket/tiny"],
        ["az://models/tiny?sv=2024&sig=sesame"],
        ["org/tiny", "--draft", "https://bucket.example/m.gguf?X-Amz-Signature=sesame"],
    ],
)
def test_an_address_with_a_credential_is_refused_and_not_repeated(model, arguments):
    error = in_process("plan", *arguments)["error"]
    assert (error["cause"], "sesame" in str(error)) == ("usage", False)


@pytest.mark.parametrize(
    ("text", "variant"),
    [
        ("hf.co/org/tiny-GGUF", None),
        ("hf.co/org/tiny-GGUF:UD-Q4_K_XL", "UD-Q4_K_XL"),
        ("HuggingFace.co/org/tiny-GGUF:latest", "latest"),
        ("huggingface.co/org/tiny-GGUF:tiny-1.5-IQ3_M.gguf", "tiny-1.5-IQ3_M.gguf"),
        ("https://hf.co/org/tiny-GGUF:q8_0/", "q8_0"),
        ("https://huggingface.co/org/tiny-GGUF/resolve/main/Q8/a.gguf?download=true", "Q8/a.gguf"),
    ],
)
@pytest.mark.parametrize("hub_setting", ["huggingface", "modelscope"])
def test_names_as_ollama_writes_them(text, variant, hub_setting):
    found = parse_reference(text, hub=hub_setting)
    assert (found.store.name, found.name, found.variant) == ("hub", "org/tiny-GGUF", variant)
    assert parse_reference(found.address, hub=hub_setting).store is found.store


@pytest.mark.parametrize("token", ["hf_sesame\vopen", "hf_sesame…"])
def test_a_token_that_was_copied_badly_is_not_repeated(model, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    error = in_process("plan", "org/tiny")["error"]
    assert (error["cause"], "sesame" in str(error)) == ("model-gated", False)


def test_a_folder_takes_a_tag_too_and_is_never_taken_for_a_scheme(home, tmp_path, monkeypatch):
    (tmp_path / "modelscope").mkdir()
    monkeypatch.chdir(tmp_path)
    assert parse_reference("modelscope://org/tiny").store.name == "modelscope"
    write_gguf(tmp_path / "tiny-F16.gguf", 0.001)
    write_gguf(tmp_path / "tiny-BF16.gguf", 0.002)
    assert in_process("plan", f"{tmp_path}:f16")["model"]["name"] == "tiny-F16"


@pytest.mark.parametrize("hub", ["huggingface", "modelscope"])
def test_the_short_scheme_means_hugging_face(hub):
    found = parse_reference("hf://org/tiny-GGUF:Q8_0", hub=hub)
    assert (found.store.name, found.name, found.variant) == ("hub", "org/tiny-GGUF", "Q8_0")


@on("hub")
def test_a_program_that_logs_everything_logs_no_password(remote, tiny, monkeypatch, caplog):
    address = remote.publish("tiny", tiny)
    monkeypatch.setenv("HF_ENDPOINT", os.environ["HF_ENDPOINT"].replace("://", "://me:open-sesame@"))
    with caplog.at_level("DEBUG"), suppress(launcher.StokerError):
        launcher.plan(address, profile="h100")
    assert ("/api/models/org/tiny" in caplog.text, "open-sesame" in caplog.text) == (True, False)
