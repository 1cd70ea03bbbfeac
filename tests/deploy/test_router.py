"""The real HAProxy with the printed rules, before replicas that echo and before real servers."""

import http.client
import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from support.commands import QUESTION, ROOT, eventually, in_process, request, scripted
from support.routers import Routers

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
SYSTEM = 'You are a helpful assistant. Réponds {"role": "user"} 中文.\n' * 1000
TOOL = {"name": "send", "parameters": {"properties": {"messages": {"type": "array"}, "input": {}}}}


class Echo(ThreadingHTTPServer):
    """A replica that answers with the request's body. With the header Hold, it waits for `release` midway."""

    def __init__(self, routers, number):
        super().__init__((routers.replica_address(number), routers.port), EchoHandler)
        self.number, self.requests, self.release = number, [], threading.Event()
        self.readiness = self.status = 200
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        routers.callback(self.go_away)

    def go_away(self):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Probes hang up.


class EchoHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(self.server.readiness)
        self.send_header("Content-Length", 0)
        self.end_headers()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(self.headers)
        self.send_response(self.server.status)
        self.send_header("Number", self.server.number)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:1])
        if "Hold" in self.headers:
            self.server.release.wait()
        self.close_connection = True
        if "Cut" not in self.headers:
            self.wfile.write(body[1:])


def printed(model, *arguments):
    return in_process("k8s", model, "--profile", "cpu-16gb", "--image", "x", "--router", *arguments)


@pytest.fixture
def routers(tiny, tmp_path):
    with Routers(printed(tiny)["manifests"], tmp_path) as made:
        yield made


@pytest.fixture
def echoes(routers):
    replicas = [Echo(routers, number) for number in range(2)]
    routers.find(0, 1)
    routers.start(0)
    return replicas


def replica_for(url, body, **options):
    reply = request(url, body, **options)
    assert reply.status == 200
    return int(reply.headers["Number"])


def connect(url):
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)


def begin(url, body, headers, path=CHAT):
    connection = connect(url)
    connection.request("POST", path, json.dumps(body), headers)
    return connection.getresponse()


def history(user, turn):
    texts = [f"I am user {user}.", *(f"Text {number}" for number in range(2 * turn))]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def chat(user, turn):
    return {"tools": [TOOL], "messages": [{"role": "system", "content": SYSTEM}, *history(user, turn)]}


def with_cache_marks(user, turn):
    *earlier, last = history(user, turn)
    block = {"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}
    return {"system": SYSTEM, "messages": [*earlier, {"role": "user", "content": [block]}]}


def with_one_opening(user, turn):
    return {"instructions": SYSTEM, "input": history("x", turn), "prompt_cache_key": f"session-{user}"}


def with_a_large_image(user, turn):
    first, *later = history(user, turn)
    return {"messages": [first | {"images": ["A" * 2**21]}, *later]}


def rendered(user, turn):
    turns = "".join(f"<|im_start|>{each['role']}\n{each['content']}" for each in history(user, turn))
    return f"<|im_start|>system\n{SYSTEM}{turns}<|im_start|>assistant\n"


CONVERSATIONS = {
    "chat": chat,
    "sorted keys": lambda *at: json.dumps(chat(*at), sort_keys=True, indent=1, ensure_ascii=False).encode(),
    "cache marks": with_cache_marks,
    "responses": lambda *at: {"instructions": SYSTEM, "input": history(*at)},
    "cache key": with_one_opening,
    "image": with_a_large_image,
    "completions": lambda *at: {"prompt": rendered(*at)},
    "tgi": lambda *at: {"inputs": rendered(*at), "parameters": {}},
    "plain text": lambda user, turn: {"prompt": f"Story {user}. " + "And then. " * (200 + turn)},
    "tokens": lambda user, turn: {"prompt": [user, *range(400 + turn)]},
    "infill": lambda user, turn: {"input_prefix": "x" * turn, "input_extra": [{"text": f"{user} " * 900}]},
}


def test_conversations_with_one_system_prompt_spread_and_stay(routers, echoes):
    for kind, body_of in CONVERSATIONS.items():
        users = [len(kind) * 1000 + sum(kind.encode()) * 10 + number for number in range(5)]
        # With an odd number of users, taking turns would move each of them.
        turns = [[replica_for(routers.urls[0], body_of(user, turn)) for user in users] for turn in range(3)]
        assert turns == [turns[0]] * 3, kind
        assert sorted(Counter(turns[0]).values()) == [2, 3], kind
    assert "helpful" not in routers.log


def test_many_requests_at_once_with_one_opening_are_spread(routers, echoes):
    replies = [begin(routers.urls[0], chat(0, 0), {"Hold": "yes"}) for _ in range(10)]
    assert Counter(reply.headers["Number"] for reply in replies) == {"0": 5, "1": 5}
    for reply in replies:
        reply.close()


def test_bytes_keys_and_errors_pass_unchanged(routers, echoes):
    keys = {"Authorization": "Bearer first-key", "x-api-key": "second-key"}
    nested = b'{"messages": [{"role": "user", "content": ' + b'{"a":' * 100_000
    for body in (b'{"z": 1.50, "unknown" :[1e3],"z":"\\u00e9"}', b"\0 not JSON", nested, b"{" * 2**22):
        for status in (200, 400, 429, 500):
            echoes[0].status = echoes[1].status = status
            reply = request(routers.urls[0] + "/any/route?key=third-key", body, keys)
            assert (reply.status, reply.text.encode()) == (status, body)
    received = echoes[0].requests + echoes[1].requests
    assert [{name: each[name] for name in keys} for each in received] == [keys] * 16
    assert "/any/route 429" in routers.log
    assert "-key" not in routers.log


def test_a_replica_that_is_not_ready_gets_no_request(routers, echoes):
    url = routers.urls[0]
    home = echoes[replica_for(url, chat(0, 0))]
    other = echoes[1 - home.number]
    home.status = 503  # before any probe has seen it
    assert replica_for(url, chat(0, 1)) == other.number
    home.status = 200
    assert replica_for(url, chat(0, 2)) == other.number  # Its cache is there now.

    other.readiness = 503
    routers.wait_for(1)
    assert {replica_for(url, chat(user, 0)) for user in range(4)} == {home.number}

    home.go_away()
    refused = request(url, chat(0, 0))
    assert (refused.status, refused.json["error"]["code"]) == (503, "not_ready")
    assert refused.headers["Retry-After"] == "1"

    Echo(routers, 2)
    routers.find(other.number, 2)
    assert eventually(lambda: request(url, chat(0, 0)).headers["Number"]) == "2"


def test_conversations_stay_while_other_replicas_come_and_go(routers, echoes):
    url = routers.urls[0]
    before = {user: replica_for(url, chat(user, 0)) for user in range(8)}
    for number in (2, 3):
        Echo(routers, number)
    routers.find(1, 2, 3)
    eventually(lambda: replica_for(url, {}) == 3)
    routers.wait_for(3)
    routers.start(1)  # It numbers the replicas in another order.
    after = {user: replica_for(routers.urls[1], chat(user, 1)) for user in before}
    assert [after[user] for user in before if before[user] == 1] == [1] * 4
    assert 0 not in after.values()
    assert {user: replica_for(url, chat(user, 2)) for user in reversed(before)} == after


def test_a_reply_that_has_begun_is_not_repeated(routers, echoes):
    reply = begin(routers.urls[0], chat(0, 0), {"Hold": "yes", "Cut": "yes"})
    assert reply.read(1) == b"{"
    for echo in echoes:
        echo.release.set()
    with pytest.raises(http.client.IncompleteRead):
        reply.read()
    assert len(echoes[0].requests + echoes[1].requests) == 1


def test_a_router_finishes_its_requests_and_the_next_knows_the_conversations(routers, echoes):
    first, second = routers.urls
    homes = [replica_for(first, chat(user, 0)) for user in range(9)]
    routers.start(1)
    busy, idle = connect(first), connect(first)
    busy.request("POST", CHAT, json.dumps(chat(0, 1)), {"Hold": "yes"})
    running = busy.getresponse()

    def is_last_request(connection):
        connection.request("POST", CHAT, "{}")
        reply = connection.getresponse()
        assert reply.read() == b"{}"
        return reply.will_close

    assert not is_last_request(idle)
    routers.processes[0].terminate()
    eventually(lambda: "stopped" in routers.log)
    assert is_last_request(idle)
    for echo in echoes:
        echo.release.set()
    assert json.load(running) == chat(0, 1)
    assert is_last_request(busy)
    assert routers.processes[0].wait(30) == 0
    order = sorted(range(9), key=homes.__getitem__)  # Taking turns cannot give this.
    assert [replica_for(second, chat(user, 1)) for user in order] == sorted(homes)


def test_real_servers_answer_every_dialect(routers, serve, tiny):
    def start(number):
        host = ("--host", routers.replica_address(number), "--allow-host", "*")
        return serve(tiny, *host, port=routers.port, env=scripted() | {"STOKER_API_KEY": "the-key"})

    with ThreadPoolExecutor() as pool:
        servers = list(pool.map(start, range(2)))
    routers.find(0, 1)
    routers.start(0, 1)
    key = {"Authorization": "Bearer the-key"}

    def ask(route, body=None, router=0, **options):
        return request(routers.urls[router] + route, body, key, **options)

    few = {"messages": QUESTION, "max_tokens": 2}
    ends = [
        (CHAT, few | {"stream": True}, "data: [DONE]"),
        ("/v1/completions", {"prompt": "Hi", "stream": True}, "data: [DONE]"),
        ("/v1/messages", few | {"stream": True}, "message_stop"),
        ("/v1/responses", {"input": "Hi", "stream": True}, "response.incomplete"),
        ("/generate_stream", {"inputs": "Hi"}, '"generated_text":"word'),
        ("/api/chat", {"messages": QUESTION}, '"done":true'),
    ]
    for route, body, end in ends:
        assert end in ask(route, body).text.strip().splitlines()[-1], route
    for route in ("/v1/embeddings", "/v1/rerank", "/infill", "/v1/messages", "/api/generate", "/unknown"):
        for headers in (key, {}):
            direct = servers[0].request(route, {"prompt": 5}, headers=headers)
            routed = request(routers.urls[0] + route, {"prompt": 5}, headers)
            assert (routed.status, routed.text) == (direct.status, direct.text)
    assert ask("/v1/models").json["data"][0]["id"] == tiny.name

    stored = [ask("/v1/responses", {"input": "Hi"}) for _ in range(4)]
    assert len({reply.headers["X-Replica"] for reply in stored}) == 2
    for reply in stored:
        response = reply.json
        reference = {"type": "item_reference", "id": response["output"][0]["id"]}
        for router in (0, 0, 1, 1):
            following = ask(
                "/v1/responses", {"input": "More", "previous_response_id": response["id"]}, router
            )
            assert following.status == 200
            assert ask("/v1/responses", {"input": [reference]}, router).status == 200
            assert ask(f"/v1/responses/{response['id']}", router=router).json == response
        assert ask(f"/v1/responses/{response['id']}", method="DELETE").json["deleted"]

    def in_flight():
        return sum(server.metric("stoker_requests_in_flight") for server in servers)

    for endless in ({"block": True}, {"stream": True, "pause": 600.0}):
        leaving = connect(routers.urls[0])
        leaving.request("POST", CHAT, json.dumps(few | endless), key)
        eventually(lambda: in_flight() == 1)
        leaving.close()
        eventually(lambda: in_flight() == 0)


def test_only_the_routers_own_services_select_its_pods(tiny):
    made = printed(tiny, "--replicas", "2", "--monitoring")
    of_kind = {(each["kind"], each["metadata"]["name"]): each for each in made["manifests"]}
    name = made["manifests"][0]["metadata"]["name"]
    pods = {
        "replica": of_kind["Deployment", name]["spec"]["template"]["metadata"]["labels"],
        "router": of_kind["StatefulSet", f"{name}-router"]["spec"]["template"]["metadata"]["labels"],
    }

    def selected(service):
        selector = of_kind["Service", service]["spec"]["selector"]
        return [kind for kind, labels in pods.items() if selector.items() <= labels.items()]

    assert selected(name) == selected(f"{name}-router-replicas") == ["replica"]
    assert selected(f"{name}-router") == ["router"]
    scraped = of_kind["ServiceMonitor", name]["spec"]["selector"]["matchLabels"]
    services = [each["metadata"] for each in made["manifests"] if each["kind"] == "Service"]
    assert [each["name"] for each in services if scraped.items() <= each["labels"].items()] == [name]
    assert "--build-arg ROUTER=yes" in made["commands"][0]


@pytest.mark.skipif("CRDS" not in os.environ, reason="docs/architecture.md says which files CRDS must hold")
def test_the_example_of_an_inference_pool_fits_the_crds_and_the_replicas(api_server):
    api_server("apply", "--server-side", "-f", os.environ["CRDS"], check=True)
    api_server("wait", "--for=condition=Established", "crd", "--all", check=True)
    text = (ROOT / "examples/inference-pool.yaml").read_text()
    check = ("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-")
    checked = api_server(*check, input=text)
    assert checked.returncode == 0, checked.stderr
    assert api_server(*check, input=text.replace("FailOpen", "Open")).returncode
    pool = next(yaml.safe_load_all(text))["spec"]
    examples = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    (service,) = [each["spec"] for each in examples if each["kind"] == "Service"]
    assert pool["selector"]["matchLabels"] == service["selector"]
