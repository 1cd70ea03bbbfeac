"""The gateway, in front of a scripted engine."""

import json
import re
import shutil
import socket
import subprocess

import psutil
import pytest
from hypothesis import given, settings
from support.bodies import malformed_requests
from support.commands import QUESTION, Server, eventually, run, scripted

from launcher.gateway.proxy import SHORTEST_QUEUE

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--name", "ours", "--log-format", "json", env=scripted()) as running:
        yield running


@pytest.fixture(scope="module")
def locked(tiny, tmp_path_factory):
    key_file = tmp_path_factory.mktemp("key") / "key"
    key_file.write_bytes(b"\xef\xbb\xbfsesame\r\n")
    with Server(
        tiny, "--api-key-file", key_file, "--allow-origin", "https://app.example", env=scripted()
    ) as running:
        yield running


def open_request(server, body):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    data = json.dumps({"messages": QUESTION, **body})
    connection.sendall(
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    return connection


def test_any_name_reaches_the_model_and_unknown_fields_pass_through(server):
    reply = server.chat(model="gpt-4", novelty={"a": 1}).json
    assert (reply["model"], reply["received"]["model"], reply["received"]["novelty"]) == (
        "ours",
        "ours",
        {"a": 1},
    )
    assert [model.id for model in server.client.models.list()] == ["ours"]


def test_usage_is_streamed_only_on_request_and_counted_always(server):
    before = server.metric("stoker_generated_tokens_total")
    assert not any("usage" in event for event in server.chat(stream=True, max_tokens=5).events)
    *_, usage, done = server.chat(stream=True, max_tokens=7, stream_options={"include_usage": True}).events
    assert (usage["usage"]["completion_tokens"], done) == (7, "[DONE]")
    assert server.metric("stoker_generated_tokens_total") - before == 12


def test_a_stream_that_just_ends_gets_an_error_event_in_each_dialect(server):
    assert server.chat(stream=True, cut=True).events[-1]["error"]["code"] == "engine_failed"
    cut = {"stream": True, "cut": True}
    reply = server.request("/v1/messages", {"messages": QUESTION, **cut})
    assert (reply.events[-1]["error"]["type"], "event: error" in reply.text) == ("api_error", True)
    last = server.request("/v1/responses", {"input": "hi", **cut}).events[-1]
    assert (last["response"]["status"], last["error"]["code"]) == ("failed", "engine_failed")
    assert server.request(f"/v1/responses/{last['response']['id']}").status == 404


def test_a_stop_sequence_is_named_and_counted_on_an_engine_without_a_tokenizer(server):
    before = server.metric("stoker_prompt_tokens_total")
    reply = server.request("/v1/messages", {"messages": QUESTION, "stop_sequences": ["rd"]}).json
    assert server.metric("stoker_prompt_tokens_total") - before == 3
    assert (reply["content"][0]["text"], reply["stop_sequence"], reply["usage"]["input_tokens"]) == (
        "wo",
        "rd",
        3,
    )


def test_an_engine_that_ignores_tool_choice_is_no_success(server):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    assert server.chat(tools=tools, tool_choice="required", finish="stop").status == 502


def test_a_response_continues_from_a_stored_one_until_that_is_deleted(server):
    client = server.client
    first = client.responses.create(model="m", input="one", instructions="only for the first")
    reference = {"type": "item_reference", "id": first.output[0].id}
    for asked, expected in (
        ({"previous_response_id": first.id, "input": "two"}, "user:one assistant:word word  user:two"),
        ({"input": [reference, {"role": "user", "content": "two"}]}, "assistant:word word  user:two"),
    ):
        assert (
            client.responses.create(model="m", extra_body={"recite": True}, **asked).output_text == expected
        )
    client.responses.delete(first.id)
    for gone in (first.id, client.responses.create(model="m", input="one", store=False).id):
        reply = server.request("/v1/responses", {"input": "two", "previous_response_id": gone})
        assert (reply.status, reply.json["error"]["code"]) == (400, "previous_response_not_found")


def test_a_connection_that_the_engine_closes_between_requests_is_no_failure(tiny, serve):
    server = serve(tiny, env=scripted())
    assert [server.chat(hang_up=True).status for _ in range(3)] == [200] * 3


def test_what_the_engine_lacks_is_a_400_that_names_those_that_have_it(server):
    for reply in (
        server.chat(response_format={"type": "json_object"}),
        server.chat(guided_json={"type": "object"}),
        server.request("/v1/responses", {"input": "hi", "text": {"format": {"type": "json_object"}}}),
    ):
        assert reply.status == 400
        assert reply.json["error"]["message"].endswith("llamacpp, lmdeploy, mii, tgi, transformers, vllm.")
    assert "response_format" not in server.chat(response_format={"type": "text"}).json["received"]
    assert server.request("/v1/embeddings", {"input": "hi"}).json["received"]["input"] == "hi"


@pytest.mark.parametrize(
    "route", ["/update_weights", "/v1/chat/completions/../../../slots", "/v1/%2e%2e/props", "/stopService"]
)
def test_only_listed_routes_pass(server, route):
    assert server.request(route, {}).status == 404


def test_body_limits(server):
    def nested(depth):
        return json.loads("[" * depth + "]" * depth)

    assert server.chat(extra=nested(63)).status == 200
    assert server.chat(extra=nested(64)).status == 400
    assert server.chat(extra=[0] * 2**20).status == 413
    assert server.request("/v1/completions", b"[" * 100_000).status == 400
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert b" 413 " in connection.recv(100)


def test_a_full_queue_is_a_429_and_departed_clients_make_room(server):
    connections = [open_request(server, {"block": True}) for _ in range(8 + SHORTEST_QUEUE)]
    eventually(lambda: server.metric("stoker_requests_in_flight") == len(connections))
    refused = server.chat()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert server.request("/generate", {"inputs": "hi"}).json["error_type"] == "overloaded"
    for connection in connections:
        connection.close()
    eventually(lambda: server.metric("stoker_requests_in_flight") == 0)


def test_large_bodies_share_a_budget_and_small_ones_always_pass(server):
    large = {"block": True, "prompt": ["word " * 50_000] * 24}
    connections = [open_request(server, large) for _ in range(5)]
    eventually(lambda: server.request("/v1/completions", {**large, "block": False, "n": 128}).status == 429)
    assert server.chat().status == 200
    for connection in connections:
        connection.close()
    eventually(lambda: server.metric("stoker_requests_in_flight") == 0)
    assert server.chat(prompt=large["prompt"]).status == 200


def test_a_reader_that_does_not_read_holds_the_engine_back_instead_of_filling_memory(server):
    launcher = psutil.Process(server.process.pid)
    before = launcher.memory_info().rss
    with open_request(server, {"stream": True, "max_tokens": 10**6}):
        eventually(lambda: server.metric("stoker_requests_in_flight") and launcher.cpu_percent(0.3) < 5)
        assert server.metric("stoker_requests_in_flight") == 1
        assert launcher.memory_info().rss - before < 20 * 2**20


@settings(max_examples=300)
@given(malformed_requests())
def test_no_body_gives_a_500(server, sample):
    assert server.request(*sample).status < 500


def test_tgi_routes_send_minus_one_and_null_for_what_the_engine_does_not_say(server):
    body = {"inputs": "Say ", "parameters": {"max_new_tokens": 2, "details": True, "return_full_text": True}}
    (reply,) = server.request("/", body).json
    assert reply["generated_text"] == "Say word word "
    assert reply["details"]["tokens"][0] == {"text": "word ", "id": -1, "logprob": None, "special": False}
    events = server.request("/generate_stream", body).events
    assert [bool(event["details"]) for event in events] == [False, True]
    assert server.request("/info").json["max_total_tokens"] == 8192
    refused = server.request("/generate", {"inputs": "hi", "parameters": {"best_of": 2}})
    assert (refused.status, refused.json["error_type"]) == (422, "validation")


def test_requests_are_logged_by_id_and_prompts_are_not(server):
    secret = [{"role": "user", "content": "my secret prompt"}]
    reply = server.request("/v1/chat/completions", {"messages": secret}, headers={"X-Request-Id": "abc-1"})
    assert reply.headers["X-Request-Id"] == "abc-1"
    assert len(server.chat().headers["X-Request-Id"]) == 32
    assert [
        event["status"] for event in map(json.loads, server.log.splitlines()) if event.get("id") == "abc-1"
    ] == [200]
    assert "my secret prompt" not in server.log


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_metrics_satisfy_promtool(server):
    server.chat(stream=True)
    page = server.request("/metrics").text
    assert 'stoker_plan_info{backend="scripted"' in page
    assert 'stoker_stage_duration_seconds{stage="start"}' in page
    checked = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, text=True)
    # The endpoint picker's names are not ours to choose.
    remarks = [re.sub(r"^vllm:\w+ ", "", line) for line in checked.stderr.splitlines()]
    assert remarks == ["metric names should not contain ':'"] * 5


def test_the_key_guards_everything_but_probes_and_metrics(locked):
    assert {locked.status(route) for route in ("/livez", "/readyz", "/health", "/metrics")} == {200}
    assert {locked.status(route) for route in ("/v1/models", "/info", "/nothing")} == {401}
    for headers, status in (
        (KEY, 200),
        ({"x-api-key": "sesame"}, 200),
        ({"Authorization": "Bearer Sésame"}, 401),
    ):
        assert locked.request("/v1/models", headers=headers).status == status
    assert "sesame" not in locked.log + json.dumps(locked.ready)


def test_web_pages_are_kept_out_unless_listed(locked):
    assert locked.request("/v1/models", headers={**KEY, "Host": "rebound.example"}).status == 403
    stranger = locked.request("/v1/models", headers={**KEY, "Origin": "https://other.example"})
    assert (stranger.status, stranger.headers["Access-Control-Allow-Origin"]) == (403, None)
    preflight = locked.request("/v1/completions", headers={"Origin": "https://app.example"}, method="OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (
        204,
        "https://app.example",
    )


def test_listening_beyond_loopback_needs_a_key(tiny):
    result = run(tiny, "--host", "0.0.0.0", "--port", "0", "--json", env=scripted())
    assert (result.code, result.error["cause"]) == (3, "auth-required")


@pytest.mark.slow
def test_attaching_follows_the_engine_down_and_up(serve, tiny):
    engine = serve(tiny, "--name", "inner", env=scripted())
    outer = serve("outer", "--attach", engine.url)
    reply = outer.chat().json
    assert (reply["model"], reply["received"]["model"]) == ("outer", "inner")
    engine.stop()
    eventually(lambda: outer.status() == 503)
    serve(tiny, env=scripted(), port=int(engine.url.rpartition(":")[2]))
    eventually(lambda: outer.status() == 200)
    gone = run("outer", "--attach", "http://127.0.0.1:1", "--start-timeout", "0.5", "--port", "0", "--json")
    assert (gone.code, gone.error["cause"]) == (5, "start-timeout")
