"""The real docker client reads our TGI command. Its daemon is a socket that only keeps what it is asked."""

import json
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer

import pytest
from support.commands import TIMEOUT
from support.models import SEVEN_B, write_model

import launcher


class Daemon(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nApi-Version: 1.44\r\n\r\n")

    def do_POST(self):
        self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.wfile.write(b"HTTP/1.0 500 -\r\n\r\n")


@pytest.fixture
def daemon():
    with tempfile.TemporaryDirectory() as folder, UnixStreamServer(f"{folder}/socket", Daemon) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.skipif(not shutil.which("docker"), reason="the docker client is not installed")
def test_it_asks_for_our_gpus_mount_and_port(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / 'a "home", 家'))
    plan = launcher.plan(
        write_model(tmp_path / "model", **SEVEN_B), backend="tgi", profile="a10:4", devices=(1, 3)
    )
    program, *arguments = plan.command
    subprocess.run([program, "--host", f"unix://{daemon.server_address}", *arguments], timeout=TIMEOUT)
    host = daemon.asked["HostConfig"]
    assert [request["DeviceIDs"] for request in host["DeviceRequests"]] == [["1", "3"]]
    assert [(m["Source"].startswith(f'{tmp_path}/a "home", 家/'), m["ReadOnly"]) for m in host["Mounts"]] == [
        (True, True)
    ]
    assert [binding["HostIp"] for binding in host["PortBindings"]["80/tcp"]] == ["127.0.0.1"]
    assert daemon.asked["Cmd"][:2] == ["--model-id", "/model"]
