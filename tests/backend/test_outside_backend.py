"""examples/outside_backend, installed as its own package."""

import ast
import shutil
import sys

import pytest
from support.commands import ROOT, run, succeed
from support.engines import HOME, uv

from launcher import backend
from launcher.backend.api import constraints

EXAMPLE = ROOT / "examples/outside_backend"


def test_backends_import_only_public_names():
    paths = [*EXAMPLE.glob("*.py"), *ROOT.glob("backends/**/*.py")]
    paths = [path for path in paths if "workers" not in path.relative_to(ROOT).parts]  # They run elsewhere.
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    modules = [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert [module for module in modules if module.startswith("launcher")] == []
    ours = {
        (node.module, name.name)
        for node in imports
        for name in node.names
        if "launcher" in (node.module or "")
    }
    assert ("launcher.backend", "PythonNeeds") in ours
    public_modules = (backend, backend.api, constraints)
    public = {(module.__name__, name) for module in public_modules for name in module.__all__}
    assert ours - public <= {("launcher.backend", "api")}


@pytest.mark.slow
def test_it_installs_its_own_engine_and_serves(serve, home, smollm, tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    uv("pip", "install", "--python", sys.executable, "--target", tmp_path / "site", source)
    env = {"PYTHONPATH": str(tmp_path / "site"), "UV_CACHE_DIR": str(HOME / "packages")}
    arguments = (smollm, "--backend", "hf-serve")
    assert run("plan", *arguments, "--no-install", "--json", env=env).error["cause"] == "engine-not-installed"
    on_a_gpu = succeed("plan", *arguments, "--profile", "rtx-3060-laptop", env=env)
    assert on_a_gpu["pins"][0] == "torch==2.10.0"

    server = serve(*arguments, env=env)
    assert "Paris" in server.answer()
    assert server.plan["command"][0].startswith(str(home / "engines"))
    assert succeed("plan", *arguments, env=env)["install"] == []
