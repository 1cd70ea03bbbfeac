"""Deadlines, fallback, restarts and shutdown, through the real command and a scripted engine."""

import json
import os
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.commands import eventually, is_alive, run, scripted, succeed
from support.faults import STEPS, play_round, play_round_in_step, play_round_of_swaps
from support.models import SEVEN_B, write_model

from launcher.server.site import free_port

pytestmark = pytest.mark.slow

OUT_OF_MEMORY = "crash:torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def starts(home, engine="scripted"):
    path = home / f"{engine}-starts"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def fail(model, *arguments, **scripts):
    return run(model, "--port", "0", "--json", *arguments, env=scripted(**scripts))


def test_the_port_answers_503_with_the_stage_until_the_engine_has_generated(serve, tiny):
    server = serve(tiny, env=scripted("talk:1.5"), port=free_port(), wait=False)
    eventually(lambda: server.status("/livez") == 200)
    eventually(lambda: server.request("/readyz").json == {"ok": False, "stage": "start"})
    assert server.chat().status == 503
    assert server.wait().status("/readyz") == server.status("/health") == 200
    assert ("Ready" in server.log, "\x1b" in server.log) == (True, False)


def test_a_busy_port_names_its_owner(home, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(tiny, "--port", taken.getsockname()[1], "--json", env=scripted())
    assert (result.code, result.error["cause"]) == (3, "port-in-use")
    assert f"pid {os.getpid()}" in result.error["message"]


def test_a_silent_engine_is_ended_with_its_stack(home, tiny):
    result = fail(tiny, "--stall-timeout", "1", first="hang")
    assert (result.code, result.error["cause"]) == (5, "stalled")
    assert result.error["phase"] == "start"
    assert any("in waiting_for_ever" in line for line in result.json["evidence"])


def test_a_repeating_heartbeat_is_not_progress(home, tiny):
    assert fail(tiny, "--stall-timeout", "2", first="heartbeat").error["cause"] == "stalled"


@pytest.mark.parametrize("work", ["talk:5", "spin:5", "download:5"])
def test_slow_is_not_stuck(serve, tiny, work):
    assert serve(tiny, "--stall-timeout", "2", env=scripted(work)).answer()


def test_a_spinning_engine_meets_the_start_timeout_and_a_download_does_not(serve, tiny):
    result = fail(tiny, "--start-timeout", "2", first="spin")
    assert (result.code, result.error["cause"]) == (5, "start-timeout")
    assert serve(tiny, "--start-timeout", "3", env=scripted("download:6")).answer()


@pytest.mark.parametrize("word", ["!", ""])
def test_one_token_for_every_prompt_is_taken_for_nan(home, tiny, word):
    result = fail(tiny, first=f"say:{word}")
    assert (result.code, result.error["cause"]) == (4, "dtype-overflow")


def test_overflow_is_remedied_with_a_safer_dtype(serve, home, tmp_path):
    server = serve(
        write_model(tmp_path / "half", torch_dtype="float16"),
        "--profile",
        "t4",
        env=scripted("say:!;healthy"),
    )
    assert [start[0] for start in starts(home)] == ["float16", "float32"]
    assert server.plan["dtype"] == "float32"


def test_running_out_of_memory_is_remedied_and_then_the_next_engine_is_tried(serve, home, tiny):
    server = serve(tiny, env=scripted(OUT_OF_MEMORY, "healthy"))
    assert [start[1] for start in starts(home)] == ["8192", "4096", "2048"]
    assert server.plan["backend"] == "fallback"
    assert "Trying fallback instead" in server.log


def test_what_ran_out_of_memory_is_not_tried_by_the_next_start(serve, home, tiny):
    env = scripted(f"{OUT_OF_MEMORY};healthy")
    serve(tiny, env=env).stop()
    second = serve(tiny, env=env)
    assert [start[1] for start in starts(home)] == ["8192", "4096", "4096"]
    assert "an earlier start needed more memory than planned" in second.log
    (record,) = [json.loads(path.read_text()) for path in home.glob("measurements/*")]
    assert (record["format"], record["engine"], record["measured"] > 0) == (1, "scripted", True)
    assert succeed("plan", tiny, "--force", env=env)["context"] == 8192


def test_an_explicit_context_is_not_shortened_as_a_remedy(home, tiny):
    assert fail(tiny, "--context", "8192", first=OUT_OF_MEMORY).error["cause"] == "out-of-memory"
    again = fail(tiny, "--context", "8192", "--backend", "scripted", first=OUT_OF_MEMORY).error
    assert "an earlier start like this one ran out of memory" in again["message"]
    assert len(starts(home)) == 1


def test_a_taken_private_port_is_remedied(serve, home, tiny):
    serve(tiny, env=scripted("crash:OSError: [Errno 98] Address already in use;healthy"))
    assert len(starts(home)) == 2


@pytest.mark.parametrize(
    ("arguments", "script"),
    [
        (["--strict"], "crash"),
        (["--backend", "scripted"], "crash"),
        ([], "crash:safetensors_rust.SafetensorError: Error while deserializing header: HeaderTooLarge"),
    ],
)
def test_no_other_engine_is_tried_when_that_is_forbidden_or_pointless(home, tiny, arguments, script):
    assert fail(tiny, *arguments, first=script, second="healthy").code == 4
    assert starts(home, "fallback") == []


@pytest.mark.parametrize(("fault", "code", "cause"), [("stall", 5, "stalled"), ("cache", 3, "io-error")])
def test_a_failed_download_is_not_blamed_on_the_engine(home, hub, tmp_path, fault, code, cause):
    hub.repos["org/tiny"], hub.pause = write_model(tmp_path / "tiny"), 60 if fault == "stall" else 0
    (tmp_path / "a file").touch()
    cache = {"HF_HUB_CACHE": str(tmp_path / "a file/hub")} if fault == "cache" else {}
    env = hub.env | scripted(second="healthy") | cache
    result = run("org/tiny", "--port", "0", "--stall-timeout", "3", "--json", env=env)
    assert (result.code, result.error["cause"], result.error["phase"]) == (code, cause, "download")
    assert ("Downloading" in result.err, "Trying" in result.err) == (fault == "stall", False)


def test_a_dead_lock_is_cleared_whether_it_appears_during_a_start_or_before(serve, home, tiny):
    serve(tiny, env=scripted("lock:leave;lock")).stop()
    assert len(starts(home)) == 2
    next(home.glob("builds/*/op")).joinpath("lock").touch()
    assert "Cleared a build lock" in serve(tiny, env=scripted("lock")).log
    assert len(starts(home)) == 3


def test_a_start_does_not_wait_for_another_ones_load_and_still_clears_a_dead_lock(serve, home, tiny):
    loading = serve(tiny, env=scripted("hang"), wait=False)
    eventually(lambda: starts(home))
    assert serve(tiny, "--lock-timeout", "1", env=scripted()).answer()
    assert "whose owner is dead" in serve(tiny, env=scripted(";;baton:leave;baton")).log
    assert "Warning" not in loading.log


def test_the_nodes_of_one_server_share_a_home(serve, home, tiny):
    nodes = ("--nodes", "2", "--leader", "127.0.0.1", "--lock-timeout", "1", "--profile", "l4", "--node-rank")
    leader = serve(tiny, *nodes, "0", env=scripted("meet"), wait=False)
    eventually(lambda: starts(home))
    serve(tiny, *nodes, "1", env=scripted("meet"))
    assert leader.wait().answer()


def test_another_starts_build_keeps_its_lock(serve, home, tiny):
    first = serve(tiny, env=scripted("build"), wait=False)
    (lock,) = eventually(lambda: list(home.glob("builds/*/op/lock")))
    result = fail(tiny, "--lock-timeout", "1", first="baton")
    assert (result.code, result.error["cause"], lock.exists()) == (5, "lock-timeout", True)
    family = first.descendants
    first.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)))
    assert "Cleared a build lock" in serve(tiny, env=scripted("lock")).log


def test_a_restart_plans_against_the_memory_that_is_free_then(serve, tmp_path):
    model, profile = write_model(tmp_path / "model", **SEVEN_B), tmp_path / "machine.toml"
    card = 'memory = "64GiB"\ncores = 8\n[[accelerator]]\nkind = "cuda"\nname = "A"\ncapability = "8.6"\n'
    profile.write_text(f'driver_cuda = "13.0"\n{card}memory = "24GiB"\n')
    server = serve(model, "--profile", profile, env=scripted())
    profile.write_text(profile.read_text().replace("24GiB", "15.5GiB"))
    os.kill(server.ready["engine_pid"], signal.SIGKILL)
    eventually(lambda: server.metric("stoker_engine_restarts_total") == 1)
    (context,) = re.findall(r'stoker_plan_info.*context="(\d+)"', server.request("/metrics").text)
    assert int(context) < server.plan["context"]


def test_a_restart_says_that_the_model_has_gone(serve, tmp_path):
    server = serve(write_model(tmp_path / "model"), env=scripted())
    shutil.rmtree(tmp_path / "model")
    os.kill(server.ready["engine_pid"], signal.SIGKILL)
    assert server.process.wait(120) == 4
    assert f"The model has gone: {tmp_path / 'model'} is no longer there" in server.log
    assert server.process.stdout.read() == b""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_an_engine_that_dies_or_freezes_under_load_is_replaced(serve, tiny, number):
    server = serve(tiny, "--stall-timeout", "2", env=scripted())
    with ThreadPoolExecutor() as pool:
        plain, streamed = (
            pool.submit(server.chat, block=True),
            pool.submit(server.chat, stream=True, pause=0.05, max_tokens=9999),
        )
        eventually(
            lambda: (
                server.metric("stoker_time_to_first_token_seconds_count")
                and server.metric("stoker_requests_in_flight") == 2
            )
        )
        os.kill(server.ready["engine_pid"], number)
        assert plain.result().status == 503
        assert streamed.result().events[-1]["error"]["code"] == "engine_failed"
    eventually(lambda: server.metric("stoker_engine_restarts_total") == 1)
    assert server.answer()
    assert not psutil.pid_exists(server.ready["engine_pid"])


def test_a_busy_engine_is_not_stuck_and_one_that_sits_on_a_request_is(serve, tiny):
    server = serve(tiny, "--stall-timeout", "1.5", env=scripted())
    assert server.chat(think=True).status == 200
    assert server.chat(block=True).status == 503
    eventually(lambda: server.metric("stoker_engine_restarts_total") == 1)


def test_a_stop_lets_running_requests_finish(serve, tiny):
    server = serve(tiny, env=scripted())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.chat, stream=True, pause=0.1, max_tokens=10)
        eventually(lambda: server.metric("stoker_requests_in_flight"))
        assert server.stop() == 0
    assert running.result().events[-1] == "[DONE]"


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP],
)
def test_nothing_outlives_the_launcher(serve, tiny, number):
    server = serve(tiny, env=scripted("family"))
    family = eventually(lambda: len(found := server.descendants) == 6 and found)
    assert os.getsid(server.ready["engine_pid"]) != server.ready["engine_pid"]
    assert server.stop(number) == (-number if number == signal.SIGKILL else 0)
    eventually(lambda: not any(map(is_alive, family)))


@pytest.mark.parametrize("seed", range(6))
def test_random_faults_leave_no_hang_and_no_orphan(home, tiny, seed):
    assert play_round(seed, tiny, env=scripted("talk:0.4")).problems == []


@pytest.mark.parametrize("seed", range(3))
def test_random_faults_during_loads_and_evictions_leave_no_hang_and_no_orphan(tmp_path, seed):
    assert play_round_of_swaps(seed, tmp_path).problems == []


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("step", STEPS)
def test_random_faults_before_the_start_leave_nothing_half_written(tmp_path, step, seed):
    assert play_round_in_step(seed, step, tmp_path).problems == []
