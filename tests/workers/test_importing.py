"""A backend's own worker runs in a Python that has neither Stoker nor its dependencies."""

import json
import subprocess
import sys

import pytest

from launcher.backend import worker_command

WORKER = """
import importlib.util, json
from launcher.workers.describe import describe
from ..limits import LIMIT
from ...other.shared import WORD

def main(arguments):
    visible = [name for name in ("pydantic", "house", "limits", "keeper") if importlib.util.find_spec(name)]
    print(json.dumps([arguments, LIMIT, WORD, describe()["packages"], visible]))
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin" / "python"


def output_of(python, worker, *arguments):
    command = [*worker_command(python, worker), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env={}).stdout


def test_a_worker_imports_shared_code_and_its_own_package_and_nothing_else(bare_python, tmp_path):
    package = tmp_path / "python3.11" / "house"
    for folder in ("", "engine", "engine/workers", "other"):
        (package / folder).mkdir(parents=True)
        (package / folder / "__init__.py").write_text("import launcher.backend")
    (package / "engine/limits.py").write_text("LIMIT = 7")
    (package / "other/shared.py").write_text("WORD = 'shared'")
    (package / "engine/workers/server.py").write_text(WORKER)
    found = json.loads(output_of(bare_python, package / "engine/workers/server.py", "--port", "1"))
    assert found == [["--port", "1"], 7, "shared", {"python": "{}.{}".format(*sys.version_info)}, []]


def test_a_worker_needs_no_package(bare_python, tmp_path):
    (tmp_path / "words.py").write_text("WORD = 'beside'")
    (tmp_path / "json.py").write_text(
        "from .words import WORD\nimport json\nmain = lambda _: print(json.dumps(WORD))"
    )
    assert output_of(bare_python, tmp_path / "json.py") == '"beside"\n'
