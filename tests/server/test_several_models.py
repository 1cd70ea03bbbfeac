"""Several models behind one port, and idle unloading, through the real command and scripted engines."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.commands import eventually, is_alive, run, scripted, succeed

import launcher

pytestmark = pytest.mark.slow


@pytest.fixture
def both(tiny, tmp_path):
    """The engine `scripted` serves team/one, and `fallback` serves two."""
    path = tmp_path / "both.toml"
    tables = (("team/one", "scripted"), ("two", "fallback"))
    path.write_text("".join(f"[[models]]\nmodel='{tiny}'\nname='{n}'\nbackend='{b}'\n" for n, b in tables))
    return "--config", path


def states():
    return [model["state"] for model in succeed("ps")["servers"][0]["models"]]


def test_requests_are_routed_by_name(serve, both):
    server = serve(*both, env=scripted("healthy", "healthy"))
    assert [model.id for model in server.client.models.list()] == ["team/one", "two"]
    assert [server.chat(model=name).json["model"] for name in ("two", "team/one", "ONE")] == [
        "two",
        *["team/one"] * 2,
    ]
    unknown = server.chat(model="three")
    assert (unknown.status, unknown.json["error"]["code"]) == (404, "model_not_found")
    assert "team/one, two" in unknown.json["error"]["message"]
    message = {"model": "three", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    assert server.request("/v1/messages", message).json["error"]["type"] == "not_found_error"
    assert [server.chat().status, server.chat(model=["two"]).status] == [400, 404]
    assert [server.status(f"/v1/models/{name}") for name in ("team/one", "three")] == [200, 404]

    assert [server.metric("stoker_generated_tokens_total", name) for name in ("team/one", "two")] == [32, 16]
    families = [family.name for family in text_string_to_metric_families(server.request("/metrics").text)]
    assert len(families) == len(set(families))
    assert [line.split()[0] for line in run("ps").out.splitlines()] == ["NAME", "team/one", "two"]
    assert "fallback" in succeed("logs", "two")["engine_log"]
    assert run("chat", "two", input="Hi").code == 0
    assert server.metric("stoker_requests_total", "two") == 2

    family = server.descendants
    succeed("stop", "two")
    assert (server.process.wait(60), any(map(is_alive, family))) == (0, False)


def test_an_engine_that_keeps_dying_disturbs_no_other(serve, both):
    server = serve(*both, env=scripted("healthy;crash", "healthy"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.chat, model="two", stream=True, pause=0.1, max_tokens=20)
        eventually(lambda: server.metric("stoker_requests_in_flight", "two"))
        os.kill(server.ready["engine_pid"], signal.SIGKILL)
        assert running.result().events[-1] == "[DONE]"
    assert [server.status(f"/readyz{query}") for query in ("", "?any", "?model=one", "?model=two")] == [
        503,
        200,
    ] * 2
    assert [model["ok"] for model in server.request("/readyz").json["models"].values()] == [False, True]
    eventually(lambda: "Restarting it in 60 s" in server.log)
    assert (states(), server.chat(model="one").status, server.chat(model="two").status) == (
        ["failed", "ready"],
        503,
        200,
    )


def test_a_first_start_that_fails_ends_the_others_too(home, both):
    result = run(*both, "--port", "0", "--json", env=scripted("hang", "crash"))
    assert (result.code, result.error["message"].partition(":")[0]) == (4, "two")
    assert list(home.glob("run/engine-*")) == []


def test_an_idle_model_is_unloaded_and_the_next_requests_wait_for_it(serve, tiny):
    server = serve(tiny, "--idle-unload", "1", env=scripted("healthy;talk:1;crash;healthy"))
    assert server.chat(stream=True, pause=0.2, max_tokens=8).events[-1] == "[DONE]"
    eventually(lambda: not psutil.pid_exists(server.ready["engine_pid"]))
    eventually(lambda: states() == ["unloaded"])
    assert server.request("/readyz").json == {"ok": True, "stage": "unloaded"}
    assert [server.status("/v1/models"), server.request("/v1/rerank", {}).status] == [200, 400]
    assert (server.metric("stoker_loaded"), server.descendants) == (0, [])
    with ThreadPoolExecutor(4) as pool:
        assert [reply.status for reply in pool.map(lambda _: server.chat(model="any"), range(4))] == [200] * 4
    assert server.metric("stoker_engine_restarts_total") == 0

    eventually(lambda: server.metric("stoker_loaded") == 0)
    assert server.chat().status == 503  # This reload crashes, and is followed by a restart.
    eventually(lambda: server.chat().status == 200)


def test_python_takes_a_list(home, tiny, tmp_path, monkeypatch):
    for name, value in scripted().items():
        monkeypatch.setenv(name, value)
    (other := tmp_path / "other").symlink_to(tiny)
    with launcher.serve([tiny, other], context=1024) as server:
        assert [(each.name, each.plan.context) for each in server.models] == [("tiny", 1024), ("other", 1024)]
