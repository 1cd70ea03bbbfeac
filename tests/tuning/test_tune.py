"""The real `serve tune`: on the scripted engine for what goes wrong, and on the CPU's engines."""

import json
import os
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest
from support.commands import SERVE, TIMEOUT, eventually, is_alive, run, scripted, succeed
from support.engines import WITH_ENGINES

from launcher.tuning import answers
from launcher.units import MIB

SECRET = "the password is swordfish"


def middle(plan):
    return (plan["speed"]["low"] + plan["speed"]["high"]) / 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--budget", "soon"], "--budget is 'soon'"),
        (["--budget", "2"], "10 seconds or more"),
        (["--profile", "h100"], "does not take --profile"),
        (["--only", "treads"], "--only names treads"),
        (["--requests", "absent.jsonl"], "Cannot read"),
    ],
)
def test_wrong_usage(home, tiny, arguments, expected):
    result = run("tune", tiny, *arguments, env=scripted())
    assert (result.code, expected in result.err) == (2, True), result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        ("crash:no kernel", "exited"),
        ("say: junk", "sanity check"),
        ("break:9", "failed a request"),
        ("hang", "not ready"),
    ],
)
def test_a_rival_that_fails_is_a_row_of_the_table(home, tiny, rival, expected):
    budget = 12 if rival == "hang" else 300
    found = succeed("tune", tiny, "--budget", budget, env=scripted("healthy", rival))
    assert [row["verdict"] for row in found["candidates"]] == ["first", "failed"]
    assert expected in found["candidates"][1]["why"]
    plan = succeed("plan", tiny, env=scripted("healthy", rival))
    assert (plan["backend"], plan["speed_source"]) == ("scripted", "measured")


@pytest.mark.slow
def test_a_budget_ends_a_start_that_hangs(home, tiny):
    result = run("tune", tiny, "--budget", "10", "--stall-timeout", 3 * TIMEOUT, env=scripted("hang"))
    assert "10 s were not enough" in result.err


@pytest.mark.slow
def test_a_winner_that_starts_in_turns_is_stored_and_outlives_a_narrower_run(home, tiny):
    env = scripted("slow:0.3", "healthy")
    memory = succeed("plan", tiny, env=env)["memory"]["total"]
    command = (tiny, "--max-memory", f"{memory * 3 // 2 // MIB + 128}MiB")
    found = succeed("tune", *command, env=env)
    assert [(row["verdict"], row["rounds"] < 2) for row in found["candidates"]] == [
        ("first", True),
        ("won", True),  # Side by side, it would take two rounds.
    ]
    plan = succeed("plan", *command, env=env)
    assert (plan["backend"], plan["speed_source"]) == ("fallback", "measured")
    succeed("tune", *command, "--only", "speculation", env=env)
    assert succeed("plan", *command, env=env)["backend"] == "fallback"


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_request_to_stop_ends_the_engines_and_stores_nothing(home, tiny, spawn, stop):
    env = {**os.environ, **scripted("healthy", "hang")}
    process = spawn(SERVE, "tune", tiny, env=env, stdout=subprocess.PIPE, text=True)
    eventually((home / "fallback-starts").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(stop)
    assert "nothing is stored" in process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 130
    assert not any(map(is_alive, children))
    assert not (home / "tunings").exists()


@pytest.mark.slow
def test_own_requests_are_timed_and_stay_off_the_disk(home, tiny, tmp_path, serve):
    chat = {"messages": [{"role": "user", "content": SECRET}]}
    lines = [chat, {"prompt": SECRET}, chat | {"temperature": 1, "n": -1}]
    (file := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    other = serve(tiny, env=scripted())
    result = run("tune", tiny, "--requests", file, "--json", "-v", env=scripted("healthy", "healthy"))
    assert all(row["speeds"]["your requests"] > 0 for row in result.json["candidates"])
    assert "Leaving out line 3" in result.err
    assert f"is being served at {other.url}" in result.err
    written = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert "swordfish" not in result.out + result.err + written.decode(errors="replace")


@pytest.mark.parametrize(
    ("bits", "same", "copied", "is_right"),
    [(16, 95, 1, True), (16, 70, 1, False), (4, 70, 0.9, True), (4, 30, 1, False), (16, 100, 0.2, False)],
)
def test_answers_are_right_within_what_rounding_explains(bits, same, copied, is_right):
    def candidate(bits, tokens, copied):
        return SimpleNamespace(
            plan=SimpleNamespace(bits=bits), fidelity=bits, top_tokens=tokens, copied_share=copied
        )

    challenger = candidate(bits, ["a"] * same + ["b"] * (100 - same), copied)
    assert (answers.objection(candidate(16, ["a"] * 100, 1), challenger) is None) == is_right


def test_on_real_engines(home, smollm, llama_server):
    """Which one wins is a matter of timing. All else holds for either."""
    found = succeed("tune", smollm, "--only", "engine", "--budget", 200, "--context", 1024, env=WITH_ENGINES)
    rows = found["candidates"]
    assert [row["settings"]["engine"] for row in rows] == ["llamacpp", "transformers"]
    assert all(row["peak_memory"] > 250e6 and row["top_token_agreement"] > 0.8 for row in rows)
    winner = rows[found["winner"]]
    plan = succeed("plan", smollm, env=WITH_ENGINES)
    assert (plan["backend"], plan["tuning"]) == (winner["settings"]["engine"], found["tuning"])
    assert len(list(home.glob("prepared/*"))) == (plan["backend"] == "llamacpp")


@pytest.mark.slow
def test_serving_corrects_the_estimate(home, tiny, serve):
    """On a card, since other tests keep the CPU busy. The engine's pause is an upper limit to its speed."""
    command = (tiny, "--profile", "rtx-3090")
    server = serve(*command, env=scripted())
    for _ in range(3):
        assert server.chat(stream=True, max_tokens=100, pause=0.01).status == 200
    server.stop()
    plan = serve(*command, env=scripted()).plan
    assert (server.plan["speed"], plan["speed_source"]) == (None, "measured")
    assert 0 < middle(plan) < 110
