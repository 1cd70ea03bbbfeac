"""What a stop does to connections, and to the requests that it must cut."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from support.commands import eventually, scripted
from support.rigs import private_network, require_rig, sh

from launcher.config import Settings
from launcher.gateway import server
from launcher.gateway.proxy import EngineProxy
from launcher.report import Reporter
from launcher.workspace import Workspace


def test_an_idle_connection_is_closed_before_the_engines_end(monkeypatch):
    monkeypatch.setattr(server, "NEXT_REQUEST_SECONDS", 0)
    workspace = Workspace(Settings(port=0), Reporter())
    gateway = server.Gateway(workspace)
    proxy = EngineProxy("model", {}, workspace)
    gateway.add_model(proxy)
    with (
        gateway,
        closing(HTTPConnection(gateway.url.removeprefix("http://"), timeout=10)) as kept,
    ):
        gateway.run(proxy.stand_by(""))
        kept.request("GET", "/livez")
        kept.getresponse().read()
        gateway.drain()
        assert kept.sock.recv(1) == b""


@pytest.mark.slow
@pytest.mark.parametrize("is_hurried", [False, True], ids=["deadline", "second-signal"])
def test_a_request_that_is_cut_says_that_the_server_is_stopping(serve, tiny, is_hurried):
    running = serve(tiny, "--drain-timeout", "600" if is_hurried else "2", env=scripted())
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(running.chat, stream=True, pause=0.5, max_tokens=60)
        eventually(lambda: running.metric("stoker_time_to_first_token_seconds_count"))
        running.process.send_signal(signal.SIGTERM)
        eventually(lambda: running.status() == 503)
        assert running.chat().json["error"]["message"] == "The server is stopping."
        if is_hurried:
            running.process.send_signal(signal.SIGTERM)
    error = streamed.result().events[-1]["error"]
    assert (error["code"], error["message"]) == ("server_stopping", "The server is stopping.")
    assert ("--drain-timeout gives" in running.log) != is_hurried


@pytest.mark.slow
def test_a_load_balancer_that_probes_gets_notice_before_requests_are_refused(serve, tiny):
    require_rig("ip")
    with private_network():
        sh("ip", "address", "add", "10.88.0.1/32", "dev", "lo")
        running = serve(tiny, "--host", "10.88.0.1", "--no-auth", env=scripted())
        assert running.status() == 200
        running.process.send_signal(signal.SIGTERM)
        eventually(lambda: running.status() == 503)
        assert running.chat().status == 200
        assert running.process.wait(60) == 0
