"""An engine that takes minutes to build is built while a long download runs, and serves at once."""

from dataclasses import replace

import pytest
from support.commands import eventually, scripted
from support.models import SEVEN_B, with_random_weights, write_model

from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan

# Of 128 chunks. The test ends the slow one early; the other is just long enough to be measured.
SLOW_LINE, FAIR_LINE = 2, 0.035


@pytest.fixture
def start(hub, serve, tmp_path):
    hub.repos["org/tiny"] = with_random_weights(write_model(tmp_path / "tiny"), 8)

    def start_downloading(pause, **variables):
        hub.pause = pause
        env = hub.env | scripted(second="healthy") | {"STOKER_NO_INSTALL": "0", "SCRIPTED_BUILD_MINUTES": "1"}
        return serve("org/tiny", env=env | variables, wait=False)

    return start_downloading


@pytest.mark.slow
@pytest.mark.parametrize(("fails", "backend"), [("", "scripted"), ("1", "fallback")])
def test_a_long_download_builds_it_and_a_failed_build_costs_nothing(start, hub, home, fails, backend):
    server = start(SLOW_LINE, SCRIPTED_BUILD_FAILS=fails)
    eventually((home / "build-began").exists)
    assert hub.bytes_sent < 4 * 2**20
    hub.pause = 0
    assert server.wait().plan["backend"] == backend
    assert ("The compiler crashed." in server.log) == bool(fails)


@pytest.mark.slow
def test_a_short_download_does_not_wait_for_a_build(start, home):
    server = start(FAIR_LINE, SCRIPTED_BUILD_MINUTES="60").wait()
    assert (server.plan["backend"], (home / "build-began").exists()) == ("fallback", False)


@pytest.mark.parametrize(
    ("download_bytes", "options", "expected"),
    [
        (10**10, {}, "llamacpp"),
        (0, {}, None),
        (10**10, {"backend": "transformers"}, None),
        (10**10, {"engine_args": ("--verbose",)}, None),
    ],
)
def test_on_a_cpu_the_plan_holds_llamacpp_ready_for_a_download(tmp_path, download_bytes, options, expected):
    folder = write_model(tmp_path, **SEVEN_B | {"num_hidden_layers": 4})
    facts = gather_facts(str(folder), Settings(profile="cpu-16gb", **options), to_run=False)
    (model,) = facts.models
    model = replace(model, origin=replace(model.origin, download_bytes=download_bytes))
    plan = make_plan(replace(facts, models=(model,)))
    assert (plan.backend_name, plan.faster and plan.faster.backend_name) == ("transformers", expected)
    assert any("installs llamacpp meanwhile" in tip for tip in plan.advice) == bool(expected)
