"""`serve --on-demand`, `serve load` and `serve unload`, through the real command and scripted engines."""

import http.client
import json
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from support.commands import QUESTION, eventually, run, scripted, succeed
from support.gguf_files import write_model_file
from support.models import OPT_1_3B, SEVEN_B, write_embedder, write_model

pytestmark = pytest.mark.slow

ONE_FITS = ("--profile", "rtx-3090", "--prefer", "quality")  # of SEVEN_B's size


@pytest.fixture(autouse=True)
def _with_no_other_models(own_stores, monkeypatch):
    for name, value in scripted().items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return [write_model(folder / name, **SEVEN_B) for name in ("a", "b")]


def states(server):
    return {name: model["stage"] for name, model in server.request("/readyz").json["models"].items()}


def loaded(server):
    return {name for name, stage in states(server).items() if stage == "ready"}


def engines(server):
    return [child for child in server.descendants if child.ppid() != server.process.pid]


def starts(home):
    return len((home / "scripted-starts").read_text().splitlines())


def test_two_large_models_take_turns_each_with_the_plan_that_it_would_get_alone(serve, large):
    server = serve("--on-demand", *large, *ONE_FITS)
    assert states(server) == {"a": "unloaded", "b": "unloaded"}
    assert not server.descendants
    alone = succeed("plan", large[1], *ONE_FITS)
    for name in "abab":
        assert server.chat(model=name).json["model"] == name
        assert (loaded(server), len(engines(server))) == ({name}, 1)
    plan = succeed("load", "b")["plan"]
    for key in ("quantization", "context", "cache_tokens", "cpu_layers"):
        assert plan[key] == alone[key]
    assert [line.split()[2] for line in run("ps").out.splitlines()[1:]] == ["unloaded", "ready"]


def test_the_least_recently_used_leaves_within_max_memory_and_a_pinned_one_never(serve, tmp_path):
    model = write_model(tmp_path / "model", **OPT_1_3B)
    flags = ("--profile", "h100", "--cache-tokens", "2048")
    each = succeed("plan", model, *flags)["memory"]["total"]
    tables = "".join(f"[[models]]\nmodel='{model}'\nname='{name}'\n" for name in ("a", "b", "c", "pinned"))
    (tmp_path / "models.toml").write_text(f"on_demand=true\n{tables}pin=true")
    server = serve(
        "--config", tmp_path / "models.toml", *flags, "--max-memory", f"{int(3.5 * each) >> 20}MiB"
    )
    assert loaded(server) == {"pinned"}
    for name in "abac":
        server.answer(model=name)
    assert loaded(server) == {"pinned", "a", "c"}


def test_a_model_that_is_answering_is_not_stopped_and_the_waiting_streams_are_kept_alive(serve, large):
    server = serve("--on-demand", *large, *ONE_FITS)
    message = {"model": "b", "max_tokens": 2, "stream": True}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.chat, model="a", stream=True, pause=0.1, max_tokens=50)
        eventually(lambda: server.metric("stoker_requests_running", "a"))
        waiting = pool.submit(server.chat, model="b", stream=True)
        responses = pool.submit(
            server.request, "/v1/responses", {"model": "b", "input": "Hi", "stream": True}
        )
        refused = pool.submit(server.request, "/v1/messages", message)
        whole = pool.submit(server.chat, model="b")
        sdk = list(server.client.chat.completions.create(messages=QUESTION, **message))
    assert running.result().text.count("word") == 50
    assert waiting.result().text.startswith(": ")
    assert waiting.result().events[-1] == "[DONE]"
    assert responses.result().events[-1]["type"] in ("response.completed", "response.incomplete")
    assert [event["error"]["type"] for event in refused.result().events] == ["invalid_request_error"]
    assert whole.result().json["model"] == "b"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in sdk if chunk.choices) == "word word "


def test_two_clients_that_never_pause_neither_thrash_nor_starve(serve, large, home):
    server = serve("--on-demand", *large, *ONE_FITS)
    answers = {"a": 0, "b": 0}
    done = threading.Event()

    def keep_asking(name):
        while not done.is_set():
            assert server.chat(model=name, stream=True, pause=0.01, max_tokens=4).events[-1] == "[DONE]"
            answers[name] += 1

    server.answer(model="a")
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, name) for name in answers]
        eventually(lambda: starts(home) >= 3 or any(client.done() for client in clients))
        done.set()
    assert [client.result() for client in clients] == [None, None]
    assert answers["a"] >= 1
    assert answers["b"] >= 5  # in its one turn


def test_a_client_that_gives_up_costs_no_model_its_place(serve, large, home):
    server = serve("--on-demand", *large, *ONE_FITS)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.chat, model="a", stream=True, pause=0.1, max_tokens=15)
        eventually(lambda: server.metric("stoker_requests_running", "a"))
        impatient = http.client.HTTPConnection(urlsplit(server.url).netloc)
        impatient.request("POST", "/v1/chat/completions", json.dumps({"model": "b", "messages": QUESTION}))
        eventually(lambda: states(server)["b"] == "wait")
        impatient.close()
        eventually(lambda: states(server)["b"] == "unloaded")
        assert running.result().events[-1] == "[DONE]"
    server.answer(model="a")
    assert starts(home) == 1


def test_a_model_that_fails_fails_only_its_own_requests_and_with_the_cause(serve, tiny, tmp_path):
    broken = write_model(tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"not weights")
    crashing = write_model(tmp_path / "crashing")
    script = "healthy;crash:No module named 'kernels';healthy"
    server = serve("--on-demand", tiny, broken, crashing, env=scripted(script))
    server.answer(model="tiny")
    for name, cause in (("broken", "weights-corrupt"), ("crashing", "dependency-conflict")):
        reply = server.chat(model=name)
        assert (reply.status, reply.json["error"]["code"]) == (500, cause)
        assert reply.json["error"]["message"].startswith(f"{name} could not be loaded: ")
    assert states(server) == {"tiny": "ready", "broken": "failed", "crashing": "failed"}
    assert (server.status(), server.chat(model="tiny").status) == (200, 200)
    eventually(lambda: server.chat(model="crashing").status == 200)

    os.kill(succeed("load", "tiny")["engine_pid"], signal.SIGKILL)
    eventually(lambda: states(server)["tiny"] == "unloaded")
    server.answer(model="tiny")
    assert server.metric("stoker_engine_restarts_total", "tiny") == 1


def test_a_keep_alive_that_loads_nothing_is_not_left_for_the_next_client(serve, tiny):
    server = serve("--on-demand", tiny)
    assert server.request("/api/generate", {"model": "tiny", "keep_alive": 0}).json["done_reason"] == "unload"
    server.answer(model="tiny")
    (running,) = server.request("/api/ps").json["models"]
    assert datetime.fromisoformat(running["expires_at"][:19]) > datetime.now(timezone.utc).replace(
        tzinfo=None
    )


def test_a_mistake_in_the_command_is_still_refused(tiny):
    result = run("--on-demand", tiny, "./typo", "--port", "0", "--json")
    assert result.error["cause"] == "model-not-found"


def test_it_serves_what_is_on_this_machine_and_a_request_neither_downloads_nor_names_a_path(serve, hub, tiny):
    hub.repos |= {"org/here": tiny, "org/remote": tiny}
    server = serve("--on-demand", "--context", "100000", cwd=tiny.parent)
    assert (server.status(), server.request("/v1/models").json["data"]) == (200, [])
    assert "no model" in run("ps").out
    succeed("pull", "org/here")
    asked_before = len(hub.requests)
    for name in ("org/remote", str(tiny), "tiny", "./tiny", "https://example.org/org/remote"):
        reply = server.chat(model=name)
        assert (reply.status, reply.json["error"]["code"]) == (404, "model_not_found")
    assert server.chat(model="here").json["model"] == "org/here"
    assert len(hub.requests) == asked_before

    succeed("unload", "here")
    succeed("rm", "org/here")
    assert server.request("/v1/models").json["data"] == []


def test_a_whole_id_is_not_taken_for_another_repository(serve, hub, tiny):
    hub.repos |= {"org/tiny-8B-AWQ": tiny, "org/tiny-8B": tiny}
    succeed("pull", "org/tiny-8B-AWQ")
    server = serve("--on-demand")
    assert server.chat(model="org/tiny-8B").status == 404
    assert succeed("load", "org/tiny-8B")["name"] == "org/tiny-8B"
    succeed("unload", "org/tiny-8B")
    succeed("rm", "org/tiny-8B")
    assert [model["id"] for model in server.request("/v1/models").json["data"]] == ["org/tiny-8B-AWQ"]


def test_a_tag_chooses_among_the_gguf_files_of_a_repository(serve, hub, tmp_path):
    hub.repos["org/m-GGUF"] = folder = tmp_path / "files"
    folder.mkdir()
    for tag in ("Q4_0", "Q8_0"):
        write_model_file(folder / f"m-{tag}.gguf", weights=tag, layers=1, hidden=512)
    succeed("pull", "org/m-GGUF:Q4_0")
    server = serve("--on-demand", "--allow-pull")
    assert server.chat(model="hf.co/org/m-GGUF:Q4_0").status == 200
    assert server.chat(model="org/m-GGUF:Q8_0").status == 404
    succeed("unload", "org/m-GGUF:Q4_0")
    succeed("load", "org/m-GGUF:Q4_0")
    assert not list(Path(hub.env["HF_HUB_CACHE"]).rglob("*Q8_0.gguf"))

    assert succeed("load", "org/m-GGUF:Q8_0")["name"] == "org/m-GGUF:Q8_0"
    running = server.request("/api/ps").json["models"]
    assert [model["details"]["quantization_level"] for model in running] == ["Q4_0", "Q8_0"]
    assert server.chat(model="m:q8_0").json["model"] == "org/m-GGUF:Q8_0"


def test_a_model_that_is_replaced_while_listed_is_read_again(serve, tiny, tmp_path):
    model = write_embedder(tmp_path / "model")
    server = serve("--on-demand", tiny, model)
    assert server.chat(model="model").json["error"]["code"] == "wrong_task"
    shutil.rmtree(model)
    write_model(model, max_position_embeddings=512)
    server.answer(model="model")

    succeed("unload", "model")
    write_model(model, max_position_embeddings=1024)
    assert server.request("/v1/models").json["data"][1]["max_model_len"] == 1024


def test_a_request_installs_no_engine(serve, hub, tiny, home):
    hub.repos["org/here"] = tiny
    succeed("pull", "org/here")
    server = serve("--on-demand", env={**scripted("absent"), "STOKER_NO_INSTALL": "0"})
    error = server.chat(model="org/here").json["error"]
    assert error["code"] == "engine-not-installed"
    assert "`serve load org/here`" in error["message"]
    assert "--offline" not in error["message"]
    assert not list(home.glob("engines/*/*"))


def test_load_adds_a_model_to_any_server_and_unload_frees_it(serve, hub, tiny, tmp_path):
    hub.repos["org/new"] = tiny
    server = serve(tiny)
    assert succeed("load", "org/new", "--context", "64")["plan"]["context"] == 64
    write_model(tmp_path / "local")
    assert succeed("load", "./local", "--name", "mine", cwd=tmp_path)["name"] == "mine"
    assert loaded(server) == {"tiny", "org/new", "mine"}

    again = succeed("load", "new", "--context", "128")
    assert again["plan"]["context"] == 128
    for name in ("new", "tiny"):
        succeed("unload", name)
    assert not psutil.pid_exists(again["engine_pid"])
    assert (loaded(server), len(engines(server))) == ({"mine"}, 1)
    assert [server.chat(model=name).status for name in ("tiny", "new")] == [200, 200]

    refusals = [("load", "org/absent"), ("unload", "absent"), ("load", "tiny", "--context", "32")]
    causes = [run(*command, "--json").error["cause"] for command in refusals]
    assert causes == ["model-not-found", "model-not-found", "usage"]


def test_the_routes_without_a_key_do_not_list_the_machines_models(serve, tiny):
    key = "a-key-for-this-test"
    server = serve("--on-demand", tiny, env={"STOKER_API_KEY": key})
    for route in ("/", "/readyz", "/readyz?model=other", "/metrics"):
        assert "tiny" not in server.request(route).text
    assert "tiny" in server.request("/readyz", headers={"x-api-key": key}).json["models"]
    succeed("load", "tiny")
    assert server.metric("stoker_loaded", "tiny") == 1


def test_only_the_servers_user_can_command_it(serve, home, tiny):
    server = serve("--on-demand")
    (file,) = home.glob("servers/*.control")
    assert file.stat().st_mode & 0o077 == 0
    for line in (
        json.dumps({"action": "load", "model": str(tiny), "flags": {}, "key": "wrong"}),
        "[]",
        "\xff",
    ):
        with socket.create_connection(("127.0.0.1", json.loads(file.read_text())["port"])) as connection:
            connection.sendall(f"{line}\n".encode())
            assert connection.recv(1) == b""
    assert server.request("/v1/models").json["data"] == []
    assert (server.stop(), file.exists(), "Traceback" in server.log) == (0, False, False)


def test_it_runs_detached_and_as_a_service(tiny):
    started = succeed("--on-demand", tiny, "--detach", "--port", "0")
    assert [model["name"] for model in started["models"]] == ["tiny"]
    assert succeed("stop")["stopped"][0]["on_demand"] is True
    unit = succeed("service", "--on-demand")
    assert (unit["name"], "run --on-demand" in unit["text"]) == ("stoker-on-demand", True)
