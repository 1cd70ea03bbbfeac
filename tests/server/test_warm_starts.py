"""A start repeats only what may have changed since the last sound one."""

import os
import shutil

import pytest
from support.commands import scripted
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
    assert generations_before_ready(*usual) > 2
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
