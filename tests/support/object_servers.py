"""A real S3 server (SeaweedFS) and Microsoft's Azure emulator (Azurite), and a relay that makes their line faulty."""

import base64
import hmac
import http.client
import json
import os
import re
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlencode

import pytest
from filelock import FileLock
from obstore.exceptions import BaseError
from obstore.store import AzureStore, S3Store

from support.commands import CACHE, eventually, request
from support.loopback import Loopback, LoopbackHandler
from support.rigs import require_rig, sh

WEED = CACHE / "seaweedfs/bin/weed"
AZURITE = "azurite@3.35.0"  # Later ones need Node.js 22.
KEY_ID = "AKIA" + secrets.token_hex(8).upper()
SECRET_KEY = secrets.token_hex(20)
ACCOUNT = "stoker"
ACCOUNT_KEY = base64.b64encode(secrets.token_bytes(64)).decode()
PRIVATE, PUBLIC = "models", "public"  # buckets
OPTIONS = {"client_options": {"allow_http": True, "timeout": "10min"}, "retry_config": {"max_retries": 0}}


@dataclass
class ObjectServer:
    port: int
    buckets: dict

    def upload(self, folder, bucket, prefix, **options):
        for file in filter(os.path.isfile, folder.rglob("*")):
            key = f"{prefix}/{file.relative_to(folder)}"
            self.buckets[bucket].put(key, file, **{"chunk_size": 8 * 2**20, **options})  # as the AWS CLI does


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextmanager
def running(command, folder, env=None):
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder, env=env)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    with seaweedfs_running(tmp_path_factory.mktemp("seaweedfs")) as config:
        yield connect_to_s3(config)


def connect_to_s3(config):
    buckets = {name: S3Store(name, **config, **OPTIONS) for name in (PRIVATE, PUBLIC)}

    def accepts_uploads():
        with suppress(BaseError, OSError):
            return [bucket.put("first", b"An upload makes the bucket.") for bucket in buckets.values()]

    eventually(accepts_uploads, timeout=180)
    return ObjectServer(int(config["endpoint"].rpartition(":")[2]), buckets)


def upload_from_a_child(config, folder, prefix):
    """For a private network: obstore's threads would stay in it for as long as this process runs."""
    code = (
        "import json, pathlib, sys; from support.object_servers import PRIVATE, connect_to_s3; "
        "connect_to_s3(json.load(sys.stdin)).upload(pathlib.Path(sys.argv[1]), PRIVATE, sys.argv[2])"
    )
    sh(sys.executable, "-c", code, folder, prefix, input=json.dumps(config), cwd=Path(__file__).parents[1])


@contextmanager
def seaweedfs_running(folder, address="127.0.0.1"):
    """Yields the endpoint and the login."""
    require_rig(WEED)
    user = {
        "name": "user",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET_KEY}],
        "actions": ["Admin"],
    }
    anyone = {"name": "anonymous", "actions": [f"Read:{PUBLIC}", f"List:{PUBLIC}"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user, anyone]}))
    names = [
        f"{part}.{port}" for part in ("s3", "master", "volume", "filer") for port in ("port", "port.grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = f"""-dir=. -ip={address} -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=1024
        -volume.max=100 -volume.minFreeSpace=100MiB -s3 -s3.config=s3.json -s3.port.iceberg=0
        -s3.localSocket=s3.sock -filer.localSocket=filer.sock""".split()
    config = {
        "endpoint": f"http://{address}:{ports['s3.port']}",
        "access_key_id": KEY_ID,
        "secret_access_key": SECRET_KEY,
    }
    with running([WEED, "server", *flags, *(f"-{name}={port}" for name, port in ports.items())], folder):
        yield config
    for name, port in ports.items():  # It has no flag to put these elsewhere.
        Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    require_rig("npm", "node")
    installed = CACHE / AZURITE.replace("@", "-")
    with FileLock(CACHE / "azurite.lock"):
        if not (installed / "package-lock.json").exists():
            sh("npm", "install", "--no-audit", "--prefix", installed, AZURITE)
    (port,) = free_ports(1)
    endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
    flags = (
        f"--blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --skipApiVersionCheck --silent".split()
    )
    env = {**os.environ, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    folder = tmp_path_factory.mktemp("azurite")

    def make_container():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError):
            url = f"{endpoint}/{PRIVATE}?restype=container&{shared_access_signature('rwlc')}"
            return request(url, b"", method="PUT").status == 201

    with running([installed / "node_modules/.bin/azurite-blob", *flags], folder, env) as process:
        eventually(make_container, timeout=180)
        container = AzureStore(
            PRIVATE, endpoint=endpoint, account_name=ACCOUNT, account_key=ACCOUNT_KEY, **OPTIONS
        )
        yield ObjectServer(port, {PRIVATE: container})


def shared_access_signature(permissions):
    fields = {"sp": permissions, "ss": "b", "srt": "sco", "se": "2999-01-01T00:00:00Z", "sv": "2019-12-12"}
    signed = "\n".join([ACCOUNT, permissions, "b", "sco", "", fields["se"], "", "", fields["sv"], ""])
    signature = hmac.digest(base64.b64decode(ACCOUNT_KEY), signed.encode(), "sha256")
    return urlencode({**fields, "sig": base64.b64encode(signature)})


class Relay(Loopback):
    """Passes requests on unchanged, so that the real server checks their signatures.

    With a `bearer` token it checks that itself, as Google's XML API would. That API is otherwise S3's.
    """

    def __init__(self, port, bearer=None):
        super().__init__(RelayHandler)
        self.port = port
        self.bearer = bearer
        self.rewrite = lambda headers: headers  # of a reply


class RelayHandler(LoopbackHandler):
    def answer(self):
        headers = dict(self.headers)
        if self.server.bearer:
            if self.headers["Authorization"] != f"Bearer {self.server.bearer}":
                return self.reply(401, b"<Error><Code>AuthenticationRequired</Code></Error>")
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port)
        connection.request(self.command, self.path, headers=headers)
        with connection.getresponse() as reply:
            passed = {name.title(): value for name, value in reply.getheaders()}
            passed = self.server.rewrite(passed | {"Transfer-Encoding": None, "Connection": "close"})
            is_listing = re.search("list-type=2|comp=list", self.path)
            if self.command == "HEAD" or is_listing or reply.status >= 300:
                return self.reply(reply.status, reply.read(), passed)
            self.reply(reply.status, b"", passed)
            length = int(passed["Content-Length"])
            part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", passed.get("Content-Range", ""))
            start, size = map(int, part.groups()) if part else (0, length)
            name = unquote(self.path.partition("?")[0]).rpartition("/")[2]
            return self.send_content(reply, name, range(start, start + length), size)
