"""An engine is launched before the gateway is imported only if nothing has changed since a sound start."""

import os
import subprocess
import sys

import pytest
from support.commands import scripted
from support.models import write_model

LAUNCH = """
import sys
from functools import partial
import psutil
from launcher.config import load_settings
from launcher.config.model_list import listed_models
from launcher.facts.gather import gather_each
from launcher.process.probe import in_background
from launcher.report import Reporter
from launcher.server import head_start
from launcher.workspace import Workspace

settings = load_settings({})
gathering = in_background(partial(gather_each, listed_models(sys.argv[1:], settings), to_run=True))
head_start.begin(gathering, [Workspace(settings, Reporter())])
assert "aiohttp" not in sys.modules
print(len(psutil.Process().children()))
"""


def is_launched(model):
    command = [sys.executable, "-c", LAUNCH, model]
    return subprocess.check_output(command, env={**os.environ, **scripted()}, text=True).strip() == "1"


@pytest.mark.slow
def test_only_an_unchanged_model_is_launched_early(serve, home, tmp_path):
    model = write_model(tmp_path / "model")
    assert not is_launched(model)
    serve(model, env=scripted()).stop()
    assert is_launched(model)
    assert not list(home.glob("run/engine-*")), "An engine that nobody took leaves nothing behind."
    os.utime(model / "config.json")
    assert not is_launched(model)
