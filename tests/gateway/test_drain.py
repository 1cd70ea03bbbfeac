"""What a stop does to a connection that a client keeps for later."""

from contextlib import closing
from http.client import HTTPConnection

from launcher.config import Settings
from launcher.gateway import server
from launcher.gateway.proxy import EngineProxy
from launcher.report import Reporter
from launcher.workspace import Workspace


def test_an_idle_connection_is_closed_before_the_engines_end(monkeypatch):
    monkeypatch.setattr(server, "NEXT_REQUEST_SECONDS", 0)
    workspace = Workspace(Settings(port=0), Reporter())
    gateway = server.Gateway(workspace)
    gateway.add_model(EngineProxy("model", {}, workspace))
    with (
        gateway,
        closing(HTTPConnection(gateway.url.removeprefix("http://"), timeout=10)) as kept,
    ):
        kept.request("GET", "/livez")
        kept.getresponse().read()
        gateway.drain()
        assert kept.sock.recv(1) == b""
