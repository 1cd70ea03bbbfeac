"""The model manager in this process, on scripted engines, with a clock that does not wait."""

import os
import signal
import threading

import psutil
import pytest
from support.commands import STAND_INS, eventually, request, scripted
from support.models import SEVEN_B, write_model

from launcher.config import load_settings
from launcher.gateway.model_state import ModelState
from launcher.gateway.server import Gateway
from launcher.report import Reporter
from launcher.server.manager import ModelManager
from launcher.server.runner import Clock
from launcher.workspace import Workspace

pytestmark = pytest.mark.slow


class SkippingClock(Clock):
    """Skips the pauses between restarts. The long one lasts until the test ends it."""

    def __init__(self):
        self.time, self.pauses, self.retry = 0, [], threading.Semaphore(0)

    def now(self):
        return self.time

    def pause(self, seconds, workspace):
        self.pauses.append(seconds)
        while seconds >= 60 and not self.retry.acquire(timeout=0.05):
            workspace.raise_if_cancelled()


class Rig:
    def __init__(self, gateway):
        self.url, self.clock = gateway.url, SkippingClock()
        self.manager = ModelManager(gateway, load_settings({}), self.clock)

    def add(self, model, name, **flags):
        runner = self.manager.add(str(model), Workspace(load_settings({"name": name, **flags}), Reporter()))
        self.manager.ensure_ready(runner)
        eventually(lambda: runner.last_start or runner.ended.done())
        assert runner.last_start, runner.ended.exception()
        return runner

    def ask(self, name):
        body = {"model": name, "messages": [{"role": "user", "content": "Hi"}]}
        return request(f"{self.url}/v1/chat/completions", body).status


@pytest.fixture
def rig(home, monkeypatch):
    monkeypatch.syspath_prepend(STAND_INS / "plugin")
    for name, value in scripted().items():
        monkeypatch.setenv(name, value)
    with Gateway(Workspace(load_settings({"port": 0}), Reporter())) as gateway:
        yield (made := Rig(gateway))
        for runner in made.manager.runners:
            made.manager.remove(runner)


def kill_engine(runner):
    """Returns once the engine has been replaced, or the model has failed."""
    before = runner.last_start
    os.kill(before.engine_pid, signal.SIGKILL)
    eventually(lambda: runner.last_start is not before or runner.proxy.state is ModelState.FAILED)


def test_models_come_and_go_while_the_server_runs(rig, tiny):
    _, second, _ = (rig.add(tiny, name) for name in ("first", "second", "third"))
    assert [rig.ask(name) for name in ("first", "second", "third")] == [200] * 3
    rig.manager.remove(second)
    assert not psutil.pid_exists(second.last_start.engine_pid)
    assert [rig.ask(name) for name in ("first", "second", "third")] == [200, 404, 200]


def test_two_models_that_do_not_fit_together_take_turns(rig, tmp_path):
    model = write_model(tmp_path / "large", **SEVEN_B)
    first, second = (
        rig.add(model, name, profile="rtx-3090", idle_unload=3600) for name in ("first", "second")
    )
    assert [first.proxy.state, second.proxy.state] == [ModelState.UNLOADED, ModelState.READY]
    assert not psutil.pid_exists(first.last_start.engine_pid)
    assert rig.ask("first") == 200
    assert [first.proxy.state, second.proxy.state] == [ModelState.READY, ModelState.UNLOADED]


def test_a_model_that_is_forced_beyond_the_memory_stays_loaded(rig, tmp_path):
    model = write_model(tmp_path / "large", **SEVEN_B)
    runner = rig.add(model, "only", profile="rtx-4060-laptop", force=True, strict=True, idle_unload=3600)
    assert runner.last_start.plan.memory.total > runner.last_start.plan.available
    with pytest.raises(AssertionError):
        eventually(lambda: runner.proxy.state is not ModelState.READY, timeout=1.5)


def test_restarts_back_off_and_a_long_run_forgets_earlier_failures(rig, tiny):
    runner = rig.add(tiny, "only")
    kill_engine(runner)
    kill_engine(runner)
    rig.clock.time += 301
    for _ in range(4):
        kill_engine(runner)
    assert rig.clock.pauses == [0.5, 2, 0.5, 2, 8]
    assert "failed 4 times in a row" in runner.ended.exception(60).message


def test_a_failed_model_is_tried_again_until_all_have_failed(rig, tiny, monkeypatch):
    failing, sound = rig.add(tiny, "failing"), rig.add(tiny, "sound")
    monkeypatch.setenv("SCRIPTED", "crash")
    kill_engine(failing)
    eventually(lambda: rig.clock.pauses == [0.5, 2, 8, 60])
    assert [rig.ask("failing"), rig.ask("sound")] == [503, 200]

    monkeypatch.setenv("SCRIPTED", "healthy")
    rig.clock.retry.release()
    eventually(lambda: rig.ask("failing") == 200)

    monkeypatch.setenv("SCRIPTED", "crash")
    kill_engine(failing)
    kill_engine(sound)
    assert sound.ended.exception(60).exit_code == 4
