"""Every remote store behind one interface, for the tests that each of them must pass."""

import os
import secrets
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import huggingface_hub.constants  # noqa: F401  It reads its variables once, so it must not see those of a test.
import pytest
from stand_ins.modelscope_server import ModelScope

from support.hub import FakeHub
from support.loopback import Loopback
from support.object_servers import ACCOUNT, ACCOUNT_KEY, KEY_ID, PRIVATE, PUBLIC, SECRET_KEY, Relay

STORES = ("hub", "modelscope", "s3", "gs", "az")
OF_THE_STORES = (
    "AWS_",
    "AZURE_",
    "GOOGLE_",
    "GCE_",
    "IDENTITY_",
    "STORAGE_EMULATOR_",
    "MODELSCOPE_",
    "LMSTUDIO_",
)


@dataclass
class Remote:
    name: str  # as `serve list --json` gives it
    server: Loopback
    line: Loopback  # the server that sends the weights
    publish: Callable  # takes a name and a folder, and returns the model's address
    place: dict  # the variables that say where it is
    credentials: dict


@pytest.fixture
def nobody(home, tmp_path, monkeypatch):
    """A user with no models, logins or cloud settings. Returns their home folder."""
    for name in [name for name in os.environ if name.startswith(OF_THE_STORES)]:
        monkeypatch.delenv(name)
    (user := tmp_path / "user").mkdir()
    set_variables(monkeypatch, {"HOME": user, "HF_HUB_CACHE": tmp_path / "hub-cache", "OLLAMA_MODELS": user})
    return user


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def remote(request, tmp_path, monkeypatch):
    """The store that the parameter names, with private models, and this process set up to read them."""
    with OPENERS[request.param](request, tmp_path) as opened:
        request.getfixturevalue("nobody")  # Only now: installing a server needs the real home folder.
        set_variables(monkeypatch, opened.place | opened.credentials)
        yield opened


def on(*stores):
    """Runs a test on these stores, or on all of them."""
    needs_a_rig = [pytest.mark.only_with_all, pytest.mark.slow]
    cases = [pytest.param(name, marks=[] if name in STORES[:2] else needs_a_rig) for name in stores or STORES]
    return pytest.mark.parametrize("remote", cases, indirect=True)


@contextmanager
def _hub(request, folder):
    token = f"hf_{secrets.token_hex()}"

    def publish(name, model):
        hub.repos[f"org/{name}"] = model
        hub.tokens[f"org/{name}"] = token
        hub.commit = secrets.token_hex(20)
        return f"org/{name}"

    with FakeHub(folder / "hub-cache") as hub:
        yield Remote("hub", hub, hub, publish, {"HF_ENDPOINT": hub.url}, {"HF_TOKEN": token})


@contextmanager
def _modelscope(request, folder):
    token = f"ms-{secrets.token_hex()}"

    def publish(name, model):
        hub.repos[f"org/{name}"] = model
        hub.tokens[f"org/{name}"] = token
        return f"modelscope://org/{name}"

    with ModelScope(folder / "modelscope") as hub:
        place = {"MODELSCOPE_ENDPOINT": hub.url}
        yield Remote("modelscope", hub, hub.storage, publish, place, {"MODELSCOPE_API_TOKEN": token})


def _uploader(server, scheme, bucket, **defaults):
    prefix = secrets.token_hex(4)  # The server outlives the test.

    def publish(name, model, **options):
        server.upload(model, bucket, f"{prefix}/{name}", **(defaults | options))
        return f"{scheme}://{bucket}/{prefix}/{name}"

    return publish


@contextmanager
def _s3(request, folder):
    server = request.getfixturevalue("seaweedfs")
    credentials = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    with Relay(server.port) as relay:
        yield Remote(
            "s3", relay, relay, _uploader(server, "s3", PRIVATE), {"AWS_ENDPOINT_URL": relay.url}, credentials
        )


@contextmanager
def _gs(request, folder):
    server = request.getfixturevalue("seaweedfs")
    token = f"ya29.{secrets.token_hex()}"
    with Relay(server.port, bearer=token) as relay:
        publish = _uploader(server, "gs", PUBLIC, use_multipart=False)
        yield Remote(
            "gs", relay, relay, publish, {"GOOGLE_BASE_URL": relay.url}, {"GOOGLE_OAUTH_ACCESS_TOKEN": token}
        )


@contextmanager
def _az(request, folder):
    server = request.getfixturevalue("azurite")
    with Relay(server.port) as relay:
        place = {"AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT, "AZURE_STORAGE_ENDPOINT": f"{relay.url}/{ACCOUNT}"}
        publish = _uploader(server, "az", PRIVATE, use_multipart=False)
        yield Remote("az", relay, relay, publish, place, {"AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY})


OPENERS = {"hub": _hub, "modelscope": _modelscope, "s3": _s3, "gs": _gs, "az": _az}
