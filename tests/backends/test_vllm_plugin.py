"""The real vLLM 0.19 loads our plugin from the folder in which it starts."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from launcher.backends.vllm import plugin
from launcher.backends.vllm.releases import FOR_CUDA_12
from support.commands import ROOT, TIMEOUT
from support.contracts import real_engine
from support.engine_rigs import profile
from support.models import write_model

import launcher

pytestmark = pytest.mark.slow


def test_the_older_release_listens_on_loopback_and_keeps_replies_whole(engine_python, agent_model, tmp_path):
    _, machine = profile(tmp_path, "a10", driver_cuda=(12, 8))
    plan = launcher.plan(write_model(tmp_path / "model"), backend="vllm", profile=str(machine))
    python = real_engine(FOR_CUDA_12.architectures, plan, engine_python)
    plugin.install(SimpleNamespace(scratch=tmp_path))
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests/support"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [python, "-m", "vllm_plugin_checks", agent_model]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "listens on": ["127.0.0.1"],
        "logprobs": ["你好世界", "你好世界"],
        "answer": "Write <think> first.",
    }
