"""Clients' connections: more of them than the server may open, and kept ones on a server that is not ready."""

import http.client
import json
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from support.commands import QUESTION, eventually, scripted
from support.models import write_model

pytestmark = pytest.mark.slow


def with_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def port_of(server):
    return int(server.url.rpartition(":")[2])


@pytest.mark.parametrize("sent", [b"", b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n", b"POST /v1/ch"])
def test_idle_connections_are_shed_and_the_server_lives(serve, tiny, sent):
    server = serve(tiny, env=scripted(), preexec_fn=with_few_files)
    with ThreadPoolExecutor() as pool, ExitStack() as idle:
        streamed = pool.submit(server.chat, stream=True, pause=0.1, max_tokens=20)
        eventually(lambda: server.metric("stoker_time_to_first_token_seconds_count"))
        for _ in range(500):
            idle.enter_context(socket.create_connection(("127.0.0.1", port_of(server)))).sendall(sent)
        assert streamed.result().events[-1] == "[DONE]"
        server.engine.kill()  # A restart needs files too.
        eventually(lambda: server.metric("stoker_engine_restarts_total") == 1)
        assert server.answer()


def test_a_server_whose_connections_are_all_busy_refuses_with_503_and_is_alive(serve, tiny):
    server = serve(tiny, env=scripted(), preexec_fn=with_few_files)
    body = json.dumps({"messages": QUESTION, "stream": True, "pause": 1.0, "max_tokens": 600})
    with ExitStack() as busy:
        for _ in range(64):
            connection = busy.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port_of(server))))
            connection.request("POST", "/v1/chat/completions", body)
            assert busy.enter_context(connection.getresponse()).status == 200
        with ThreadPoolExecutor(20) as pool:
            refused = list(pool.map(lambda _: server.chat(), range(100)))
        assert {(reply.status, reply.json["error"]["code"]) for reply in refused} == {(503, "overloaded")}
        assert (server.status("/livez"), server.status()) == (200, 503)
    eventually(lambda: server.chat().status == 200)
    assert server.metric("stoker_engine_restarts_total") == 0


def test_a_server_that_is_not_ready_closes_a_kept_connection(serve, tiny):
    server = serve(tiny, env=scripted("healthy;hang"))
    with closing(http.client.HTTPConnection("127.0.0.1", port_of(server), timeout=30)) as connection:

        def ask():
            connection.request("POST", "/v1/chat/completions", json.dumps({"messages": QUESTION}))
            reply = connection.getresponse()
            reply.read()
            return reply.status, reply.will_close

        assert ask() == (200, False)
        server.engine.kill()
        assert connection.sock.recv(1) == b""
        connection.close()
        assert ask() == (503, True)
        connection.request("GET", "/livez")
        assert connection.getresponse().will_close


def test_a_kept_connection_stays_while_another_model_answers(serve, tiny, tmp_path):
    server = serve(tiny, write_model(tmp_path / "other"), env=scripted("healthy;healthy;hang"))
    with closing(http.client.HTTPConnection("127.0.0.1", port_of(server))) as connection:

        def ask():
            connection.request("GET", "/livez")
            reply = connection.getresponse()
            reply.read()
            return reply.will_close

        assert not ask()
        os.kill(server.ready["models"][0]["engine_pid"], signal.SIGKILL)
        eventually(lambda: server.status() == 503)
        assert not ask()
