"""Installing engines, and installing Stoker itself."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support.commands import ROOT, SERVE, Server, eventually, is_alive, run, succeed
from support.engines import HOME, uv

from launcher.backend.python.pip_settings import pip_settings, uv_variables

slow = pytest.mark.slow


def test_pips_settings_reach_uv(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex-url = https://me:p%40ss@mirror.example/simple\nfind-links =\n  {tmp_path}\n  /not/there\n",
        "utf-8-sig",
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_CERT", "/ca.pem")
    variables = uv_variables(pip_settings())
    assert [variables[name] for name in ("UV_DEFAULT_INDEX", "UV_FIND_LINKS", "SSL_CERT_FILE")] == [
        "https://me:p%40ss@mirror.example/simple",
        str(tmp_path),
        "/ca.pem",
    ]


@pytest.mark.slow
def test_no_install_refuses_and_a_named_python_must_have_the_engine(home, tiny):
    assert (
        run(tiny, "--no-install", "--backend", "transformers", "--port", "0", "--json").error["cause"]
        == "engine-not-installed"
    )
    error = run("plan", tiny, "--backend", "transformers", "--engine-python", sys.executable, "--json").error
    assert "lacks torch, transformers" in error["message"]
    assert not (home / "engines").exists()


def test_an_interrupted_install_is_not_taken_for_a_finished_one(
    engine_python, home, tiny, spawn, monkeypatch
):
    monkeypatch.setenv("UV_CACHE_DIR", str(HOME / "packages"))
    process = spawn(SERVE, "install", "transformers", stderr=subprocess.DEVNULL)
    eventually(lambda: list(home.glob("engines/*/lib/*/site-packages/transformers")), timeout=300)
    assert run("install", "transformers", "--lock-timeout", "0.5").code == 5
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)))
    assert succeed("plan", tiny, "--backend", "transformers")["install"]
    assert succeed("install", "transformers")["installed"]
    assert list(home.glob("engines/*/lib/*/site-packages/torch/__pycache__/__init__*.pyc"))
    assert not list(home.glob("engines/*/lib/*/site-packages/bitsandbytes"))
    assert succeed("plan", tiny, "--backend", "transformers")["install"] == []


@slow
def test_a_python_without_venv_is_told_what_to_install(tmp_path):
    for name in ("serve", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    without = f"import runpy, sys; sys.modules['ensurepip'] = None; runpy.run_path({str(tmp_path / 'serve')!r}, run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", without], capture_output=True, text=True)
    assert (result.returncode, "apt install python3" in result.stderr) == (3, True)


def files_to_install(folder):
    """The code and data in a folder, by their relative paths."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if path.suffix not in (".pyc", ".md")}


@pytest.mark.parametrize(("version", "way"), [("3.10", "wheel"), ("3.13", "git")])
def test_the_package_serves_from_outside_the_checkout(engine_python, smollm, home, tmp_path, version, way):
    pythons = [
        *sorted((ROOT.home() / ".pyenv/versions").glob(f"{version}.*/bin/python")),
        shutil.which(f"python{version}"),
    ]
    if not pythons[0]:
        pytest.skip(f"Python {version} is not installed")
    source = tmp_path / "source"
    for name in ("launcher", "backends", "profiles"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    sources = files_to_install(source / "launcher")
    for name in ("backends", "profiles"):
        sources |= {name / path for path in files_to_install(source / name)}
    if way == "wheel":
        uv("build", "--wheel", source, "--out-dir", tmp_path)
    else:
        subprocess.run(
            "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm t",
            shell=True,
            cwd=source,
            check=True,
        )
    uv("venv", "--python", pythons[0], tmp_path / "env")
    uv(
        "pip",
        "install",
        "--python",
        tmp_path / "env/bin/python",
        next(tmp_path.glob("*.whl"), f"git+file://{source}"),
    )
    shutil.rmtree(source)
    (installed,) = tmp_path.glob("env/lib/*/site-packages/launcher")
    assert files_to_install(installed) == sources
    program = tmp_path / "env/bin/stoker"
    assert b"vllm" in subprocess.check_output([program, "plan", smollm, "--profile", "h100"], cwd=tmp_path)
    with Server(smollm, "--engine-python", engine_python, program=[program], cwd=tmp_path) as server:
        assert "Paris" in server.answer()
