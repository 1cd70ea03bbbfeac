"""`serve logs` after the end, and a port that one of our own servers has."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.commands import SERVE, eventually, in_process, request, run, scripted

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.process.logs import LOG_VARIABLE
from launcher.report import Reporter
from launcher.server import registry
from launcher.workspace import Workspace

slow = pytest.mark.slow


@slow
def test_logs_outlive_a_stop_a_clash_and_a_kill(serve, home, tiny):
    first = serve(tiny, "--name", "team/first", env=scripted("talk:0.1"))
    port = first.url.rpartition(":")[2]
    clash = run(tiny, "--port", port, "--json", env=scripted()).error
    assert f"serving team/first (pid {first.process.pid})" in clash["message"]
    assert (clash["cause"], f"`serve stop {port}`" in clash["fix"]) == ("port-in-use", True)
    assert in_process("logs", port)["ended"] is None

    assert first.stop() == 0
    assert not list(home.glob("servers/*.json"))  # All that an older `serve ps` reads.
    stopped = run("logs", "first")
    assert [word in stopped.out for word in ("Ready", "Stopped", "loaded shard 0")] == [True] * 3
    assert f"team/first at {first.url} (pid {first.process.pid}) was stopped at" in stopped.err
    assert in_process("logs", port)["ended"]["how"] == "stopped"
    assert "port-in-use" in in_process("logs", "tiny")["ended"]["error"]

    serve(tiny, "--name", "second", env=scripted("talk:0.1")).stop(9)
    killed = run("logs", "--follow")
    assert ("loaded shard 0" in killed.out, "second at" in killed.err, "killed" in killed.err) == (True,) * 3
    assert in_process("ps")["servers"] == []
    assert "second, team/first" in in_process("logs", "third")["error"]["fix"]


@slow
def test_logs_of_a_failed_start_hold_every_engine_that_was_tried(home, tiny):
    assert run(tiny, "--port", "0", env=scripted("crash:one broke", "crash:two broke")).code == 4
    failed = run("logs", "tiny")
    assert failed.out.splitlines()[-2:] == ["one broke", "two broke"]
    assert ("\nError " in failed.out, "failed at" in failed.err, "[engine-failed]" in failed.err) == (
        True,
    ) * 3


@slow
def test_a_detached_servers_log_is_bounded_and_followed(home, tiny, spawn, tmp_path, monkeypatch):
    small = (
        "from launcher.process import logs; logs.LARGEST_PART = 2000; import launcher.__main__ as m; m.main()"
    )
    log, followed = tmp_path / "server.log", tmp_path / "followed"
    for name, value in {**scripted(), LOG_VARIABLE: str(log)}.items():
        monkeypatch.setenv(name, value)
    arguments = (tiny, "--port", "0", "--json", "--log-format", "json")
    with open(log, "ab") as stderr, open(followed, "w") as out:
        server = spawn(sys.executable, "-c", small, *arguments, stdout=subprocess.PIPE, stderr=stderr)
        with server.stdout:
            url = json.loads(server.stdout.readline())["url"]
        following = spawn(SERVE, "logs", "-f", stdout=out)
    ids = [f"request-{number}" for number in range(60)]
    for count, id in enumerate(ids):
        request(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 1}, {"X-Request-Id": id})
        if count % 10 == 0:
            eventually(lambda id=id: f'"{id}"' in followed.read_text())
    if sys.platform == "linux":  # A traceback must not go to a part that has been dropped.
        assert Path(f"/proc/{server.pid}/fd/2").resolve() == log.resolve()
    server.terminate()
    assert (server.wait(60), following.wait(60)) == (0, 0)
    events = list(map(json.loads, followed.read_text().splitlines()))
    assert [event["id"] for event in events if event["event"] == "request"] == ids
    assert events[-1]["event"] == "stopped"
    assert sum(part.stat().st_size for part in tmp_path.glob("server.log*")) < 5000 < followed.stat().st_size


def test_only_the_latest_endings_are_kept(home, monkeypatch):
    monkeypatch.setattr(registry, "ENDED_KEPT", 3)
    workspace = Workspace(Settings(home=home), Reporter())
    for number in range(5):
        monkeypatch.setattr(registry, "_birth", lambda _, number=number: str(number))
        with suppress(StokerError), registry.registered([f"m{number}"], home / "a.log", workspace):
            raise StokerError("stalled", "No progress.")
    assert [server.names for server in registry.ended_servers(home)] == ["m4", "m3", "m2"]
    assert in_process("logs")["ended"]["error"] == "No progress. [stalled]"


def test_a_released_record_of_a_killed_server_still_leads_to_its_log(home):
    assert in_process("logs")["error"]["cause"] == "server-not-found"
    released = json.loads((Path(__file__).parents[1] / "release/075da35/server.json").read_text())
    (home / "servers").mkdir(parents=True)
    (home / "servers/old.json").write_text(json.dumps(released | {"host": registry.socket.gethostname()}))
    found = in_process("logs", "40301")
    assert (found["engine_log"], found["ended"]["how"]) == (released["engine_log"], "killed")
