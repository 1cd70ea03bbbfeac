"""The pipeline's stages, in front of an engine that plays back a list of replies."""

import asyncio
import json
import threading
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from launcher.backends.llamacpp import api as llamacpp
from launcher.backends.vllm import api as vllm
from support.commands import QUESTION, request

from launcher.backend.api import Api, BackendStage, RawText, edit_deltas
from launcher.config import Settings
from launcher.gateway.metrics import Metrics
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.gateway.upstream import Upstream
from launcher.report import Reporter
from launcher.server.sanity.generation import NotSane, find_doubts
from launcher.workspace import Workspace

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = {
    "tool_calls": [{"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
}
OVERFLOW = {"error": {"message": "Context size has been exceeded."}}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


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

    def add(self, api, *replies, name="ours"):
        self.engine.replies += replies
        proxy = EngineProxy(name, {}, self.workspace)
        url = f"http://127.0.0.1:{self.engine.server_port}"
        self.gateway.add_model(proxy)
        self.gateway.open(proxy, Upstream(url, "", "/", "theirs", "engine", api, context=100), {}, "ok")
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


@streamed_or_not
def test_a_backends_own_stage_changes_the_request_and_the_reply(rig, stream):
    class Shout(BackendStage):
        def __call__(self, request):
            return edit_deltas(self.inner(request.changed(context=self.engine.context)), self.shout)

        def shout(self, delta):
            delta.text = delta.text.upper()

    rig.add(Api(stages=(Shout,)), texts("a", "b"))
    assert rig.chat(stream) == ({"content": "AB"}, 2)
    assert rig.engine.received[0]["context"] == 100


def test_fields_that_only_the_engine_knows_reach_the_client(rig):
    rig.add(Api(), texts("a"), [{"content": "a", "novelty": 2}])
    assert rig.post().json["timings"] == 1
    first = rig.post(stream=True).events[0]
    assert (first["timings"], first["choices"][0]["delta"]["novelty"]) == (1, 2)


@streamed_or_not
def test_a_second_pass_replaces_the_free_answer_and_the_thought_comes_once(rig, stream):
    thought = {"reasoning_content": "Hm."}
    rig.add(Api(), [thought, *texts("Prose")], [thought, *texts("{", "}")])
    reply = rig.chat(stream, tools=TOOLS, response_format={"type": "json_object"})
    assert reply == ({**thought, "content": "{}"}, 3)
    assert ["response_format" in body for body in rig.engine.received] == [False, True]


@streamed_or_not
def test_a_reply_goes_on_after_an_overflow(rig, stream):
    rest = texts("c") if stream else texts("ab", "c")
    rig.add(llamacpp.API, [*texts("a", "b"), OVERFLOW], rest)
    assert rig.chat(stream, max_tokens=20) == ({"content": "abc"}, 5 + 1 if stream else 2)
    again = rig.engine.received[1]
    assert (again["messages"][1:], again["max_tokens"]) == (
        ([{"role": "assistant", "content": "ab"}], 15) if stream else ([], 20)
    )


def test_a_call_that_was_streamed_before_an_overflow_is_not_sent_again(rig):
    rig.add(llamacpp.API, [CALL, OVERFLOW], [CALL])
    assert rig.chat(stream=True, tools=TOOLS) == (CALL, 1)


def test_llamacpp_refuses_tools_that_its_template_would_drop(rig):
    rig.add(replace(llamacpp.API, shows_tools=False), texts("a"))
    assert [rig.post(tools=TOOLS, tool_choice=choice).status for choice in ("auto", "none")] == [400, 200]


def test_llamacpp_gets_batches_of_few_tokens_or_one_long_input():
    async def batches(lengths):
        return [lengths[batch] async for batch in llamacpp.TokenBatcher().batches(lengths)]

    assert asyncio.run(batches([1024, 1024, 1, 3000, 5])) == [[1024, 1024], [1], [3000], [5]]
    assert list(map(len, asyncio.run(batches([1] * 300)))) == [256, 44]


def test_vllm_reports_its_own_cache_use(rig):
    rig.add(vllm.API)
    rig.engine.page = "".join(
        f'{vllm.CACHE_USE}{{engine="{n}"}} {use}\n' for n, use in enumerate((0.25, 0.5))
    )
    assert "\nstoker_cache_usage_ratio 0.5\n" in rig.get("/metrics").text


def test_metrics_name_the_model_only_while_there_are_several(rig):
    def generated():
        return [
            line
            for line in rig.get("/metrics").text.splitlines()
            if line.startswith("stoker_generated_tokens_total")
        ]

    rig.add(Api(), texts("a", "b"))
    rig.post()
    other = rig.add(Api(), name="other")
    assert generated() == [
        'stoker_generated_tokens_total{model="ours"} 2.0',
        'stoker_generated_tokens_total{model="other"} 0.0',
    ]
    rig.gateway.remove_model(other)
    assert generated() == ["stoker_generated_tokens_total 2.0"]


def test_a_server_without_models_says_so(rig):
    assert (rig.get("/readyz").status, rig.get("/metrics").status) == (503, 200)
    assert rig.get("/v1/models").json["data"] == []
    assert [rig.post(**fields).json["error"]["code"] for fields in ({}, {"model": "m"})] == [
        "model_not_found"
    ] * 2


def test_an_edit_reaches_chunks_that_were_left_as_bytes():
    async def engine():
        yield RawText(b'data: {"choices": [{"text": "a"}]}\n\n')

    async def edited():
        return [
            delta.text async for delta in edit_deltas(engine(), lambda delta: setattr(delta, "text", "b"))
        ]

    assert asyncio.run(edited()) == ["b"]


def piece(index, arguments, name=None):
    return {"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [piece(0, '{"a":', "f"), piece(1, '{"b":', "g"), piece(0, "1}"), *texts("Hi"), piece(1, "2}")],
        [piece(0, "", "f"), *texts("H"), piece(0, '{"a":1}'), *texts("i"), piece(1, '{"b":2}', "g")],
        [piece(0, '{"a":1}', "f"), piece(1, '{"b":2}', "g"), piece(0, " "), *texts("Hi")],
    ],
)
def test_interleaved_calls_keep_their_own_arguments(rig, deltas):
    rig.add(Api(), deltas)
    output = request(rig.gateway.url + "/v1/responses", {"input": "Go", "stream": True}).events[-1][
        "response"
    ]["output"]
    calls = [(item["name"], item["arguments"]) for item in output if item["type"] == "function_call"]
    assert calls == [("f", '{"a":1}'), ("g", '{"b":2}')]
    assert [item["content"][0]["text"] for item in output if item["type"] == "message"] == ["Hi"]


def test_metrics_are_registered_only_on_the_gateways_thread(rig, monkeypatch):
    threads, family = set(), Metrics.family

    def recorded(*arguments, **options):
        threads.add(threading.current_thread().name)
        return family(*arguments, **options)

    monkeypatch.setattr(Metrics, "family", recorded)
    rig.add(Api())
    assert threads == {"gateway"}


def test_a_reply_that_is_not_http_does_not_reveal_the_engines_key(rig, monkeypatch):
    monkeypatch.setattr(Engine, "send", lambda self, *_: self.wfile.write(b"not http\r\n\r\n"))
    rig.engine.replies.append(texts("a"))
    upstream = Upstream(
        f"http://127.0.0.1:{rig.engine.server_port}", "sesame", "/", "theirs", "engine", Api()
    )
    with pytest.raises(NotSane, match="ClientResponseError") as failure:
        find_doubts(upstream, 10, needs_chat=False)
    assert "sesame" not in str(failure.value)
