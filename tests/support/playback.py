"""The real gateway, in front of an engine that plays back a list of replies."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from launcher.config import Settings
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.gateway.upstream import Upstream
from launcher.report import Reporter
from launcher.workspace import Workspace
from support.commands import QUESTION, request

CHAT = "/v1/chat/completions"
OVERFLOW = {"error": {"message": "Context size has been exceeded."}}


class Engine(BaseHTTPRequestHandler):
    """Each reply is a list of deltas, perhaps with an error last. A prompt has five tokens for each message."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + self.server.page.encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt_tokens = 5 * len(body["messages"])
        if self.path != CHAT:
            return self.send(200, {"input_tokens": prompt_tokens, "prompt": body["messages"][-1]["content"]})
        self.server.received.append(body)
        deltas = self.server.replies.pop(0)
        if isinstance(deltas, tuple):  # a status and an error
            return self.send(*deltas)
        head = {"id": f"reply-{len(self.server.received)}", "model": "theirs", "timings": 1}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(deltas)}
        if not body.get("stream"):
            choice = {"message": joined(deltas), "finish_reason": "stop"}
            whole = {**head, "choices": [choice], "usage": usage}
            return self.send(*((500, OVERFLOW) if OVERFLOW in deltas else (200, whole)))
        chunks = [each if each == OVERFLOW else {**head, "choices": [{"delta": each}]} for each in deltas]
        chunks.append({**head, "choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage})
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return self.wfile.write(
            f"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n{events}".encode()
        )

    def send(self, status, document):
        self.wfile.write(f"HTTP/1.0 {status} -\r\n\r\n{json.dumps(document)}".encode())


def joined(deltas):
    message = {}
    for delta in deltas:
        for name in delta.keys() & {"content", "reasoning_content", "tool_calls"}:
            if delta[name]:
                message[name] = message[name] + delta[name] if name in message else delta[name]
    return message


def texts(*pieces):
    return [{"content": piece} for piece in pieces]


class Rig:
    def __init__(self, engine, gateway, workspace):
        self.engine, self.gateway, self.workspace = engine, gateway, workspace

    def add(self, api, *replies, name="ours", **facts):
        self.engine.replies += replies
        proxy = EngineProxy(name, {}, self.workspace)
        url = f"http://127.0.0.1:{self.engine.server_port}"
        self.gateway.add_model(proxy)
        self.gateway.open(
            proxy, Upstream(url, "", "/", "theirs", "engine", api, context=100, **facts), {}, "ok"
        )
        return proxy

    def get(self, route):
        return request(self.gateway.url + route)

    def post(self, **fields):
        return request(self.gateway.url + CHAT, {"messages": QUESTION, **fields})

    def chat(self, stream, **fields):
        """The message and the generated tokens, which must not depend on `stream`."""
        reply = self.post(stream=stream, stream_options={"include_usage": stream}, **fields)
        if not stream:
            return joined([reply.json["choices"][0]["message"]]), reply.json["usage"]["completion_tokens"]
        *chunks, last, _ = reply.events
        assert {(chunk["id"], chunk["model"]) for chunk in (*chunks, last)} == {("reply-1", "ours")}
        return joined(chunk["choices"][0]["delta"] for chunk in chunks), last["usage"]["completion_tokens"]


@pytest.fixture
def rig():
    workspace = Workspace(Settings(port=0), Reporter())
    with ExitStack() as stack:
        engine = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Engine))
        engine.replies, engine.received, engine.page = [], [], ""
        threading.Thread(target=engine.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(engine.shutdown)
        yield Rig(engine, stack.enter_context(Gateway(workspace)), workspace)
