"""A start repeats only what may have changed since the last sound one."""

import json
import os
import shutil

import pytest
from support.commands import run, scripted
from support.engines import WITH_ENGINES
from support.models import write_model

pytestmark = pytest.mark.slow


def generations_before_ready(serve, home, *arguments):
    """As the real llama-server's log counts them."""
    server = serve(*arguments, env=WITH_ENGINES)
    assert server.ready["sanity"] == "ok"
    server.stop()
    return max(home.glob("logs/*llamacpp*.log")).read_text().count("processing task")


def test_an_unchanged_start_generates_once_and_any_change_brings_back_the_trials(
    serve, home, smollm_gguf, tmp_path
):
    file = shutil.copy(smollm_gguf, tmp_path / "copy.gguf")
    usual = (serve, home, file, "--context", 512)
    assert generations_before_ready(*usual) == 3  # None is repeated: some builds would abort.
    assert generations_before_ready(*usual) == 1

    os.utime(file)
    assert generations_before_ready(*usual) > 2
    (record,) = home.glob("starts/*.json")
    record.write_text('{"format": 1, "cond')
    assert generations_before_ready(*usual) > 2
    assert generations_before_ready(*usual) == 1
    assert generations_before_ready(*usual, "--cache-bits", 8) > 2


def test_another_answer_than_last_time_brings_back_the_trials(serve, home, tmp_path):
    model = write_model(tmp_path / "model")
    found = []
    for _ in range(3):
        server = serve(model, env=scripted("healthy;say: the"))
        found.append(server.ready["sanity"])
        server.stop()
    assert found == ["ok", "doubtful", "doubtful"]
    assert not list(home.glob("starts/*.json"))


def engines_started(home):
    return len((home / "scripted-starts").read_text().splitlines())


def test_the_engine_that_was_launched_early_is_the_one_that_serves(serve, home, tiny):
    serve(tiny, env=scripted()).stop()
    server = serve(tiny, env=scripted())
    assert server.answer(max_tokens=1) == "word "
    assert (engines_started(home), server.engine.pid) == (2, server.ready["engine_pid"])


def test_an_early_engine_that_crashes_gets_the_usual_remedies(serve, tiny):
    serve(tiny, env=scripted("healthy;crash", "healthy")).stop()
    assert serve(tiny, env=scripted("healthy;crash", "healthy")).plan["backend"] == "fallback"


def test_a_warm_start_notices_that_the_branch_has_moved(serve, hub, tiny):
    hub.repos["owner/tiny"] = tiny
    revisions = []
    for commit in ("c" * 40, "c" * 40, "d" * 40):
        hub.commit = commit
        server = serve("owner/tiny", env={**scripted(), **hub.env})
        revisions.append(server.plan["model"]["revision"])
        server.stop()
    assert revisions == ["c" * 40, "c" * 40, "d" * 40]


def test_a_tokenizer_that_changed_after_a_sound_start_is_checked_again(serve, home, tmp_path):
    model = write_model(tmp_path / "model")
    serve(model, env=scripted()).stop()
    vocabulary = {f"token{number}": 10**6 + number for number in range(300)}
    (model / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    assert run(model, "--port", 0, "--json", env=scripted()).error["cause"] == "tokenizer-broken"
