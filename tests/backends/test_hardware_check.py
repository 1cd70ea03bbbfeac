"""scripts/check-hardware and the kit that carries it, on this machine's CPU."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from support.commands import ROOT, TIMEOUT, scripted
from support.engines import WITH_ENGINES, cached_environment, layered_environment, site_packages
from support.gpu_engines import KERNELS, TRITON

from launcher.hardware.profiles import load_profile
from launcher.tuning import gauge
from launcher.units import GIB

CHECK = ROOT / "benchmarks/hardware"
SMALL = ("--only", "SmolLM2-135M", "--context", "128", "--concurrency", "2")
NO_CARDS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(CHECK)


@pytest.fixture
def without_network():
    cut = ["unshare", "--map-root-user", "--net"]
    if sys.platform != "linux" or subprocess.run([*cut, "true"]).returncode:
        pytest.skip("this machine allows no network namespace")
    return [*cut, sys.executable, "-c", RAISE_LOOPBACK]


def check(*arguments, prefix=(), env=WITH_ENGINES):
    command = [*prefix, sys.executable, CHECK, *arguments]
    env = {**os.environ, **NO_CARDS, **env}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def test_it_measures_each_engine_without_a_network_and_outlives_a_broken_one(
    llama_server, home, tmp_path, without_network
):
    env = {**scripted("crash"), **WITH_ENGINES, "HF_HOME": str(tmp_path / "no-models")}
    result = check(*SMALL, "--out", tmp_path, prefix=without_network, env=env)
    text = (tmp_path / "hardware-check.json").read_text()
    document = json.loads(text)
    rows = {row["backend"]: row for row in document["rows"]}
    assert (result.returncode, [name for name in rows if "error" in rows[name]]) == (1, ["scripted"]), (
        result.stderr
    )
    for engine in ("llamacpp", "transformers"):
        plan, measured = rows[engine]["plan"], rows[engine]["measured"]
        assert plan["model"]["parameters"] == 134_515_008
        assert plan["memory"]["weights"] < measured["memory"] < 1.1 * plan["memory"]["total"]
        assert 0.85 < measured["filled_tokens"] / plan["cache_tokens"] <= 1
        assert f"{plan['memory']['total'] >> 20} / {measured['memory'] >> 20}" in result.stdout
    assert (result.stdout, "Skipped mindie" in result.stdout) == (
        (tmp_path / "hardware-check.md").read_text(),
        True,
    )
    assert not [folder for folder in (tmp_path, ROOT, *WITH_ENGINES.values()) if str(folder) in text]
    assert not list(home.iterdir())


def test_a_wrong_answer_fails_its_row(engine_python, home, tmp_path):
    arguments = ("--only", "tiny-opt", "--backend", "scripted", "transformers", "--out", tmp_path)
    result = check(*arguments, env={**scripted(), **WITH_ENGINES})
    rows = {row["backend"]: row for row in json.loads((tmp_path / "hardware-check.json").read_text())["rows"]}
    assert (result.returncode, rows["transformers"]["measured"]["right_answers"]) == (1, 16)
    assert "the right answer is" in rows["scripted"]["error"]
    assert "==> tiny-opt on scripted" in (tmp_path / "hardware-check.log").read_text()


def test_the_kit_serves_on_lmdeploy_and_mii_where_there_is_only_torch_and_no_network(
    engine_python, tmp_path, without_network
):
    version = "{}.{}".format(*sys.version_info)
    subprocess.run(
        [ROOT / "scripts/pack-gpu-kit", tmp_path / "kit.tar", "--python-version", version], check=True
    )
    (folder := tmp_path / "the GPU's machine").mkdir()
    subprocess.run(["tar", "--extract", "--file", tmp_path / "kit.tar"], cwd=folder, check=True)
    layers = map(site_packages, (cached_environment("triton", TRITON), engine_python))
    python = layered_environment(tmp_path / "machine", *layers, KERNELS)
    # The kit's environment reads this folder's .pth files, as the machine's own Python does.
    (site_packages(python) / "on_cpu.pth").write_text("import lmdeploy_on_cpu, mii_on_cpu")

    def run(python):
        command = [*without_network, folder / "gpu-kit/scripts/run-gpu-kit", "--profile", "a10", "--force"]
        command += ["--backend", "lmdeploy", "mii", "--only", "tiny-llama", "--concurrency", "2"]
        env = {**os.environ, "PYTHON": str(python)}
        return subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=3 * TIMEOUT
        )

    without_torch = run(sys.executable)
    assert (without_torch.returncode, " torch " in without_torch.stderr) == (2, True)
    result = run(python)
    assert result.returncode == 0, result.stderr
    rows = json.loads((folder / "hardware-check.json").read_text())["rows"]
    assert {row["backend"]: row["measured"]["right_answers"] for row in rows} == {"lmdeploy": 16, "mii": 16}
    assert "A rehearsal" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [((), "serve install transformers"), (("--context", "lots"), "not valid for context")],
)
def test_what_stops_it_is_one_clear_line(home, arguments, said):
    result = check(*arguments, env={})
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("profile", "names"),
    [
        ("cpu-16gb", ["SmolLM2-135M", "gemma-3-270m", "granite-3.1-1b-a400m", "Qwen3.5-0.8B"]),
        ("rtx-3060-laptop", ["Llama-3.2-1B", "gemma-3-1b", "granite-3.1-1b-a400m", "Qwen3.5-0.8B"]),
        ("h100", ["Llama-3.1-8B", "gemma-3-4b", "OLMoE-1B-7B", "Qwen3.5-4B"]),
    ],
)
def test_shapes_suit_the_machine(modules, profile, names):
    import shapes

    assert list(shapes.choose(load_profile(profile)).values()) == names


def test_a_cards_peak_is_what_it_gave_out_since_the_start(monkeypatch):
    machine, taken = replace(load_profile("mi300x:3"), is_profile=False), [5 * GIB, 0, 0]

    def detect(*_):
        cards = zip(machine.accelerators, taken, strict=True)
        return replace(
            machine, accelerators=[replace(c, memory_free=c.memory_free - used) for c, used in cards]
        )

    monkeypatch.setitem(gauge.DRIVERS, "rocm", detect)
    plan = {"device": "rocm", "devices": 2, "memory": {"shared_with_host": False}}
    with gauge.Gauge(machine, plan) as watching:
        taken[1:] = 2 * GIB, 3 * GIB
        watching.peaks()
        taken[1:] = 0, 0
        assert watching.peaks() == [3 * GIB, 2 * GIB]
