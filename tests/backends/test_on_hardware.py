"""`scripts/test -m hardware` installs every engine that this machine allows, and asks each a real question.

Then it runs scripts/check-hardware on them. Without a network, only that is run.
"""

import os
import subprocess

import pytest
from support.commands import ROOT, Server, run
from support.engines import HOME, SMOLLM

from launcher.facts.gather import load_backends

pytestmark = pytest.mark.hardware

# Its heads and architecture suit every engine's kernels.
MODEL = SMOLLM.replace("135M", "1.7B")


@pytest.mark.parametrize("backend", [backend.name for backend in load_backends()[0]])
def test_the_engine_answers(backend):
    arguments, env = (MODEL, "--backend", backend, "--context", "2048"), {"STOKER_HOME": str(HOME)}
    if (planned := run("plan", *arguments, "--json", env=env)).code:
        pytest.skip(planned.error["message"])
    assert run("install", backend, env=env, timeout=7200).code == 0
    with Server(*arguments, env=env) as server:
        assert "Paris" in server.answer()
        assert server.chat(stream=True).events[-1] == "[DONE]"
        print(server.log)


def test_the_hardware_check_has_no_failed_row():
    env = {**os.environ, "STOKER_HOME": str(HOME)}
    assert subprocess.run([ROOT / "scripts/check-hardware", "--out", ROOT], env=env).returncode == 0
