"""An engine that lives but does not generate, and weights that change under it."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.commands import QUESTION, STAND_INS, eventually, request, run, scripted
from support.engines import WITH_ENGINES
from support.models import with_random_weights, write_model

from launcher.process.watched_files import WatchedFiles
from launcher.server.site import free_port

pytestmark = pytest.mark.slow

SOON = 60  # Without the probes it takes --start-timeout, which is half an hour.


def restarts(server):
    return server.metric("stoker_engine_restarts_total")


def require_refusal(server, weights):
    """At once for weights on a disk. Other file systems are looked at in turns."""
    is_on_a_disk = os.major(os.stat(weights).st_dev)
    eventually(lambda: server.chat().status == 503, timeout=0 if is_on_a_disk else SOON)


def let_several_health_checks_pass(server):
    assert server.chat(think=True).status == 200


@pytest.mark.parametrize("status", [503, 500, 400])
def test_an_engine_that_answers_only_errors_is_unready_and_replaced(serve, tiny, status):
    server = serve(tiny, env=scripted("healthy;talk:1"))
    assert [server.chat(breaks=status).status for _ in range(3)] == [status] * 3
    eventually(lambda: server.status() == 503, SOON)
    eventually(lambda: restarts(server) == 1)
    assert (server.answer(), "answers only errors" in server.log) == ("word " * 16, True)


def test_requests_that_fail_by_their_own_fault_restart_nothing(serve, tiny):
    server = serve(tiny, env=scripted())
    for _ in range(3):
        assert [server.chat(fails=status).status for status in (500, 400, 400, 400)] == [500, 400, 400, 400]
        with pytest.raises(AssertionError):
            eventually(lambda: server.status() == 503, timeout=1)
    assert (restarts(server), server.metric("stoker_generated_tokens_total")) == (0, 0)


def test_an_engine_that_still_streams_is_left_alone_until_it_ends(serve, tiny):
    server = serve(tiny, env=scripted())
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(server.chat, stream=True, pause=0.1, max_tokens=50)
        eventually(lambda: server.metric("stoker_time_to_first_token_seconds_count"))
        assert server.chat(breaks=503).status == 503
        assert streamed.result().events[-1] == "[DONE]"
    eventually(lambda: restarts(server) == 1, SOON)


@pytest.mark.parametrize(("seconds", "flags", "status"), [(5, (), 200), (600, ("--stall-timeout", 3), 503)])
def test_a_full_engine_that_answers_503_may_finish_its_reply_until_it_stalls(
    serve, tiny, seconds, flags, status
):
    server = serve(tiny, *flags, env=scripted())
    with ThreadPoolExecutor() as pool:
        long_reply = pool.submit(server.chat, fills_queue=seconds)
        eventually(lambda: server.chat().status == 503)
        assert long_reply.result().status == status


def test_an_engine_that_generates_is_alive_whatever_its_health_route_says(serve, tiny):
    server = serve(tiny, env=scripted("unhealthy"))
    let_several_health_checks_pass(server)
    assert (server.status(), restarts(server)) == (200, 0)


@pytest.mark.parametrize("answered", [1, 2])
def test_an_engine_that_breaks_during_the_sanity_trials_has_not_started(home, tiny, answered):
    result = run(tiny, "--port", 0, "--json", env=scripted(f"break:{answered}"), timeout=SOON)
    assert (result.code, result.error["cause"], "Ready" in result.err) == (4, "engine-failed", False)


def test_an_attached_engine_is_unready_while_it_is_broken(serve, spawn, tmp_path):
    port, script = free_port(), STAND_INS / "plugin/scripted_engine.py"
    command = (sys.executable, script, port, "healthy", tmp_path / "starts", "float32", 64, "m")
    engine = spawn(*command)
    server = serve("m", "--attach", f"http://127.0.0.1:{port}")
    request(f"http://127.0.0.1:{port}/v1/chat/completions", {"messages": QUESTION, "breaks": 503})
    assert server.chat().status == 503
    eventually(lambda: server.status() == 503, SOON)
    assert request(f"http://127.0.0.1:{port}/v1/models").status == 200
    engine.kill()
    engine.wait()
    spawn(*command)
    eventually(lambda: server.chat().status == 200)


def test_overwritten_weights_end_the_running_replies_and_restart_the_model(serve, home, tmp_path):
    model, other = (
        write_model(tmp_path / "model"),
        write_model(tmp_path / "other", max_position_embeddings=4096),
    )
    server = serve(model, env=scripted())
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(server.chat, stream=True, pause=0.1, max_tokens=10 * SOON)
        eventually(lambda: server.metric("stoker_time_to_first_token_seconds_count"))
        shutil.copytree(with_random_weights(other, 0.5), model, dirs_exist_ok=True)
        require_refusal(server, model)
        assert "overwritten" in streamed.result().events[-1]["error"]["message"]
    eventually(lambda: restarts(server) == 1)
    assert server.request("/v1/models").json["data"][0]["max_model_len"] == 4096


def test_a_copy_over_the_weights_may_pause(serve, tmp_path):
    weights = write_model(tmp_path / "model") / "model.safetensors"
    server, whole = serve(weights.parent, env=scripted()), weights.read_bytes()
    weights.write_bytes(whole[: len(whole) // 2])
    eventually(lambda: server.log.count("Waiting until the weights are written") == 2)
    assert (server.status(), "Restarting it in" in server.log) == (503, False)
    weights.write_bytes(whole)
    eventually(lambda: server.chat().status == 200)


def test_a_mount_that_hangs_holds_up_one_look_at_the_weights(tmp_path, monkeypatch):
    (file := tmp_path / "weights").write_text("old")
    watched, answers, stat = WatchedFiles([file]), threading.Event(), Path.stat
    file.write_text("longer")
    monkeypatch.setattr(Path, "stat", lambda path, **options: answers.wait() and stat(path, **options))
    try:
        assert [watched.first_changed() for _ in range(1000)] == [None] * 1000
    finally:
        answers.set()
    assert eventually(watched.first_changed) == file


def test_weights_that_are_renamed_into_place_disturb_nothing(serve, tmp_path):
    model, other = write_model(tmp_path / "model"), write_model(tmp_path / "other")
    server = serve(model, env=scripted())
    os.replace(other / "model.safetensors", model / "model.safetensors")
    (model / "config.json").touch()
    let_several_health_checks_pass(server)
    assert restarts(server) == 0


def test_llamacpp_never_answers_from_overwritten_weights(serve, smollm_gguf, tmp_path):
    served = shutil.copy(smollm_gguf, tmp_path / "model.gguf")
    server = serve(served, "--context", 256, env=WITH_ENGINES)
    with open(served, "r+b") as file:
        file.seek(-(2**26), os.SEEK_END)
        file.write(bytes(2**26))
    require_refusal(server, served)
    shutil.copyfile(smollm_gguf, served)
    eventually(lambda: restarts(server) == 1)
    assert server.answer() == "The capital of France is Paris."
