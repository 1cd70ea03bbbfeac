"""Our own files repair themselves: installs, and prepared copies."""

import json
import shutil

import pytest
from support.commands import run, scripted, succeed
from support.models import overwrite, with_random_weights, write_model
from support.packages import wheelhouse

pytestmark = pytest.mark.slow
DAMAGE = {
    "file": lambda packages: (packages / "sample_kernels/attention.py").unlink(),
    "package": lambda packages: [shutil.rmtree(path) for path in list(packages.glob("sample_kernels*"))],
    "content": lambda packages: (packages / "sample_kernels/attention.py").write_text("raise ImportError"),
}


@pytest.fixture
def model(home, tmp_path, monkeypatch):
    folder = with_random_weights(write_model(tmp_path / "tiny"), 1.5)
    steps = {"SCRIPTED_STEPS": "install convert", "SCRIPTED_WEIGHTS": str(folder / "model.safetensors")}
    for name, value in (scripted() | wheelhouse(tmp_path / "wheels") | steps).items():
        monkeypatch.setenv(name, value)
    return folder


def damage_install(home, kind):
    DAMAGE[kind](next(home.glob("engines/scripted-*/lib/*/site-packages")))


def state():
    return next(engine["state"] for engine in succeed("doctor")["engines"] if engine["backend"] == "scripted")


@pytest.mark.parametrize("kind", DAMAGE)
def test_doctor_sees_a_damaged_install_and_install_rebuilds_it(model, home, kind):
    assert (succeed("install", "scripted")["installed"], state()) == (True, "installed")
    damage_install(home, kind)
    assert state() == "damaged"
    assert "Installing it again" in run("install", "scripted").err
    assert (state(), succeed("install", "scripted")["installed"]) == ("installed", False)


def test_a_start_rebuilds_a_damaged_install_unless_that_is_forbidden(model, home, serve):
    succeed("install", "scripted")
    damage_install(home, "package")
    error = run(model, "--port", "0", "--no-install", "--json").error
    assert (error["cause"], "sample-kernels is gone" in error["message"]) == ("install-damaged", True)
    assert serve(model).log.count("Installing it again") == 1


def test_a_damaged_install_stays_if_no_new_one_can_be_made(model, home, tmp_path):
    succeed("install", "scripted")
    damage_install(home, "file")
    for folder in (tmp_path / "wheels", home / "packages"):
        shutil.rmtree(folder)
    assert (run("install", "scripted").code != 0, state(), len(list(home.glob("engines/*")))) == (
        True,
        "damaged",
        1,
    )


@pytest.mark.parametrize("how", ["written", "silently", "truncated", "silently, before checksums"])
def test_a_damaged_prepared_copy_is_made_again(model, home, serve, how):
    succeed("prepare", model)
    (weights,) = home.glob("prepared/*/weights")
    if "checksums" in how:
        manifest = weights.with_name("stoker-manifest.json")
        manifest.write_text(
            json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "crc32"})
        )
    if how == "truncated":
        weights.write_bytes(b"")
    else:
        overwrite(weights, 1000, bytes(100), keep_time="silently" in how)
    server = serve(model)
    assert (server.ready["sanity"], server.log.count("Making it again")) == ("ok", 1)
    assert (home / "met-damage").exists() == ("silently" in how)
    assert "Checking" not in serve(model).log


def test_whole_files_are_not_made_again_when_the_engine_is_at_fault(model):
    result = run(model, "--port", "0", env={"SCRIPTED": "crash"})
    assert (result.code, "again" in result.err, result.err.count("Converting")) == (4, False, 1)
