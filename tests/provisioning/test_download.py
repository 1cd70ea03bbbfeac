"""Downloads on a poor line, through the real command."""

import signal
import subprocess
import time
from email.utils import formatdate
from pathlib import Path

import psutil
import pytest
from support.commands import SERVE, eventually, is_alive, run, scripted, succeed
from support.hub import COMMIT
from support.models import overwrite, with_random_weights, write_model, write_safetensors
from support.packages import wheelhouse

slow = pytest.mark.slow
WEIGHTS = "model.safetensors"


@pytest.fixture
def model(hub, home, tmp_path, monkeypatch):
    hub.repos["org/tiny"] = with_random_weights(write_model(tmp_path / "tiny"), 8)
    for name, value in (hub.env | scripted()).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SCRIPTED_WEIGHTS", str(tmp_path / "tiny" / WEIGHTS))
    return tmp_path / "tiny"


def storage(hub):
    return Path(hub.env["HF_HUB_CACHE"], "models--org--tiny")


def cached(hub, name=WEIGHTS):
    return storage(hub) / "snapshots" / COMMIT / name


def assert_whole(hub, model):
    assert cached(hub).read_bytes() == (model / WEIGHTS).read_bytes()
    assert sorted(path.name for path in storage(hub).iterdir()) == ["blobs", "refs", "snapshots"]
    assert len(list(storage(hub).glob("blobs/*"))) == len(list(cached(hub).parent.iterdir()))


def kill_after(hub, spawn, more_bytes):
    hub.is_holding.clear()
    hub.hold_at = hub.bytes_sent + more_bytes
    launcher = spawn(SERVE, "prepare", "org/tiny", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    assert hub.is_holding.wait(120)
    family = psutil.Process(launcher.pid).children(recursive=True)
    for process in (launcher, *family):
        process.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)))
    hub.hold_at = None


@slow
@pytest.mark.parametrize("has_progress_file", [True, False])
def test_killed_just_after_the_last_file_arrived_it_leaves_nothing(hub, model, has_progress_file):
    succeed("prepare", "org/tiny")
    (unfinished := storage(hub) / "stoker-partial-1").mkdir()
    if has_progress_file:
        (unfinished / f"{cached(hub).resolve().name}.progress").write_bytes(bytes(8))
    cached(hub).unlink()
    hub.downloaded.clear()
    succeed("prepare", "org/tiny")
    assert WEIGHTS not in hub.downloaded
    assert_whole(hub, model)


@slow
def test_killed_before_the_branch_was_recorded_the_next_start_records_it(hub, model):
    succeed("prepare", "org/tiny")
    (storage(hub) / "refs/main").unlink()
    succeed("prepare", "org/tiny")
    assert succeed("plan", "org/tiny", "--offline")["download_bytes"] == 0


@slow
def test_serve_cache_clears_an_unfinished_download_and_only_ours(hub, model, spawn):
    kill_after(hub, spawn, 2**22)
    (theirs := storage(hub) / "blobs/abc.incomplete").touch()
    assert [entry["removed"] for entry in succeed("cache", "partial", "--clean")["entries"]] == [True]
    assert (list(storage(hub).glob("stoker*")), theirs.exists()) == ([], True)


@slow
@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_mirror_without_ranges_starts_again_and_others_go_on(hub, model, spawn, has_ranges):
    size = (with_random_weights(model, 300) / WEIGHTS).stat().st_size
    kill_after(hub, spawn, size // 2)
    hub.has_ranges, before = has_ranges, hub.bytes_sent
    succeed("prepare", "org/tiny")
    assert (hub.bytes_sent - before) / size == pytest.approx(0.5 if has_ranges else 1, abs=0.1)
    assert_whole(hub, model)


@slow
def test_a_line_that_keeps_dropping(hub, model):
    hub.cut_after = 2**21
    succeed("prepare", "org/tiny")
    assert hub.downloaded.count(WEIGHTS) > 3
    assert_whole(hub, model)


@slow
@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_a_file_that_arrives_damaged_is_fetched_again(hub, model, serve, home, name):
    hub.corrupt[name] = 2
    assert f"{name} arrived damaged" in serve("org/tiny").log
    assert (hub.downloaded.count(name), (home / "met-damage").exists()) == (3, False)
    assert_whole(hub, model)


@slow
def test_a_file_that_never_arrives_whole_reaches_no_engine(hub, model, home):
    hub.corrupt[WEIGHTS] = 99
    error = run("org/tiny", "--port", "0", "--json").error
    assert (error["cause"], error["phase"]) == ("download-corrupt", "download")
    assert [cached(hub).exists(), (home / "scripted-starts").exists(), *storage(hub).glob("stoker*")] == [
        False
    ] * 2


@slow
def test_a_verified_file_is_hashed_again_only_if_it_changed_or_a_start_fails(hub, model, serve, home):
    def log_of_one_start():
        server = serve("org/tiny")
        log = server.log
        server.stop()  # A running server would see the damage, and repair it first.
        return log

    succeed("prepare", "org/tiny")
    assert "Checking" not in log_of_one_start()
    overwrite(cached(hub), 2**20, bytes(100))
    offline = run("org/tiny", "--port", "0", "--offline", "--json").error
    assert (offline["cause"], "without --offline" in offline["fix"]) == ("weights-corrupt", True)
    assert "does not match the Hub's hash" in log_of_one_start()
    assert not (home / "met-damage").exists()
    overwrite(cached(hub), 2**20, bytes(100), keep_time=True)
    assert serve("org/tiny").ready["sanity"] == "ok"
    assert (home / "met-damage").exists()
    assert_whole(hub, model)


@slow
@pytest.mark.parametrize("damage", ["header", "truncated"])
def test_a_cached_file_that_cannot_even_be_read_is_replaced(hub, model, serve, damage):
    succeed("prepare", "org/tiny")
    cached(hub).write_bytes(bytes(2**23) if damage == "header" else cached(hub).read_bytes()[:-1])
    assert serve("org/tiny").ready["sanity"] == "ok"
    assert_whole(hub, model)


@slow
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_small_cached_file_that_is_cut_short_is_replaced(hub, model, serve, name):
    succeed("prepare", "org/tiny")
    cached(hub, name).write_text("{")
    assert serve("org/tiny").ready["sanity"] == "ok"
    assert cached(hub, name).read_text() == (model / name).read_text()


@slow
def test_an_edit_in_the_cache_is_left_alone_while_it_works_and_kept_when_it_does_not(hub, model, serve, home):
    succeed("prepare", "org/tiny")
    cached(hub, "config.json").write_text(edited := (model / "config.json").read_text() + "\n")
    serve("org/tiny").stop()
    assert cached(hub, "config.json").read_text() == edited
    serve("org/tiny", env={"SCRIPTED": "healthy;say: nonsense;healthy"})
    assert cached(hub, "config.json").read_text() == (model / "config.json").read_text()
    assert next(home.glob("replaced/*/config.json")).read_text() == edited


@slow
def test_a_busy_hub_is_asked_again_in_the_plan_and_in_the_download(hub, model):
    hub.refusals = [("/revision/", 429, {"Retry-After": 2}), ("/tree/", 502, {}), ("/config.json", 500, {})]
    hub.refusals += [(WEIGHTS, 429, {"RateLimit": '"resolvers";r=0;t=3'})]
    said = run("plan", "org/tiny").err
    assert [f"again in {seconds} s" in said for seconds in (2, 3, 0.5)] == [True] * 3
    # The pause that the Hub asks for is no stall.
    hub.refusals = [("/tokenizer.json", 503, {}), ("/tokenizer.json", 429, {"Retry-After": 7})]
    succeed("prepare", "org/tiny", "--stall-timeout", "4")
    assert hub.refusals == []
    assert_whole(hub, model)


@slow
def test_a_mirror_that_lists_only_branches_gives_the_whole_model(hub, model):
    hub.refusals = [(f"/tree/{COMMIT}", 404, {})]
    succeed("prepare", "org/tiny")
    assert_whole(hub, model)


def test_a_pause_too_long_for_a_plan_is_refused_at_once(hub, model):
    hub.refusals = [("/revision/", 429, {"Retry-After": formatdate(time.time() + 3000, usegmt=True)})]
    error = run("plan", "org/tiny", "--json").error
    assert (error["cause"], "asks for a pause of" in error["message"]) == ("hub-unreachable", True)


@slow
def test_a_half_cached_model_is_resumed_from_a_slow_hub(hub, model):
    (model / WEIGHTS).unlink()
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name in names:
        write_safetensors(model / name, {name: ("F32", [64, 64])})
    (model / f"{WEIGHTS}.index.json").write_text(
        str({"weight_map": dict(zip(names, names, strict=True))}).replace("'", '"')
    )
    succeed("prepare", "org/tiny")
    cached(hub, names[1]).resolve().unlink()
    error = run("plan", "org/tiny", "--offline", "--json").error
    assert (error["cause"], "Delete" in error["fix"]) == ("hub-unreachable", False)
    hub.listing_delay, hub.downloaded = 4, []
    succeed("prepare", "org/tiny")
    assert ([name for name in hub.downloaded if name in names], cached(hub, names[1]).exists()) == (
        names[1:],
        True,
    )


@slow
def test_the_engine_installs_while_the_weights_download(hub, model, serve, home, tmp_path):
    hub.hold_at = 2**22
    server = serve(
        "org/tiny", env={**wheelhouse(tmp_path / "wheels"), "SCRIPTED_STEPS": "install"}, wait=False
    )
    eventually(lambda: list(home.glob("engines/scripted-*/stoker-environment.json")))
    assert (hub.is_holding.wait(60), cached(hub).exists()) == (True, False)
    family = server.descendants
    assert (server.stop(signal.SIGINT), any(map(is_alive, family))) == (0, False)


@slow
def test_a_second_launcher_waits_for_as_long_as_the_download_moves(hub, model, serve):
    hub.pause = 0.06
    first = serve("org/tiny", wait=False)
    eventually(lambda: WEIGHTS in hub.downloaded)
    assert f"Waiting for pid {first.process.pid}" in serve("org/tiny", "--lock-timeout", "1.5").log
    assert (first.wait().ready["sanity"], hub.downloaded.count(WEIGHTS)) == ("ok", 1)
