"""Installing with uv, from the indexes that the user's pip is set to use."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from launcher.backend.python.pip_settings import pip_settings, uses_no_index, uv_variables
from launcher.backend.python.torch_builds import TorchBuild
from launcher.errors import StokerError
from launcher.files import read_toml
from launcher.process.kept import worker_command
from launcher.process.task import run_task
from launcher.report import Stage
from launcher.units import Version, dotted
from launcher.workspace import Workspace

NO_SUCH_PACKAGE = 1  # uv's exit codes, when it only resolves
INDEX_UNREACHABLE = 2
FETCH_FAILED = b"Failed to fetch"  # uv's words for any network error


def make_venv(
    folder: Path,
    pins: Sequence[str],
    workspace: Workspace,
    stage: Stage,
    python: Version = sys.version_info[:2],
    torch: TorchBuild | None = None,
) -> Path:
    """Make a virtual environment with these requirements, and return its Python."""
    wanted = sys.executable if python == sys.version_info[:2] else dotted(python)
    _uv(["venv", "--allow-existing", "--no-project", "--python", wanted, str(folder)], workspace, stage)
    install = ["pip", "install", "--python", str(folder / "bin/python")]
    torch_source = _find_torch(torch, install, workspace, stage) if torch else []
    # Without bytecode, every start in a read-only environment compiles torch again: half a minute.
    _uv([*install, "--compile-bytecode", *torch_source, *pins], workspace, stage)
    return folder / "bin/python"


def download_source(pin: str, sha256: str, folder: Path, workspace: Workspace) -> Path:
    """Download a source package into the folder, without building it, and return the archive."""
    wanted = folder / "wanted.txt"
    lock = folder / "pylock.toml"
    archive = folder / "source.tar.gz"
    wanted.write_text(pin)
    with workspace.reporter.stage("download", f"Downloading the source of {pin}") as stage:
        resolve = ["pip", "compile", "--no-deps", "--python", sys.executable]
        _uv([*resolve, str(wanted), "--output-file", str(lock)], workspace, stage)
        source = read_toml(lock, "index's answer")["packages"][0].get("sdist") or {}
        url = source.get("url") or (folder / source.get("path", "")).resolve().as_uri()
        stage.total = source.get("size")
        stage.detail = ""
        command = [*worker_command(sys.executable, "fetch_file"), str(archive)]
        found = run_task(command, workspace, stage, env={**_uv_environment(workspace), "SOURCE_URL": url})
    wanted.unlink()
    lock.unlink()
    if found != sha256:
        message = f"The source of {pin} has the checksum {found}, not {sha256}."
        raise StokerError("install-failed", message, "Check the package index that pip is set to use.")
    return archive


def _find_torch(torch: TorchBuild, install: list[str], workspace: Workspace, stage: Stage) -> list[str]:
    """uv's arguments for this build: from the user's own sources if they have it, else PyTorch's index."""

    def resolves(arguments: list[str], *codes_for_absent: int) -> bool:
        try:
            _uv([*install, "--dry-run", "--no-deps", *arguments], workspace, stage)
        except StokerError as error:
            if error.returncode not in codes_for_absent:
                raise
            return False
        return True

    default = [f"torch==={torch.version}"]  # With ==, a local build such as 2.13.0+cpu would match too.
    if torch.index is None:
        return default
    own = [f"torch=={torch.version}+{torch.index}"]
    if resolves(own, NO_SUCH_PACKAGE):
        return own
    official = [f"torch=={torch.version}", "--torch-backend", torch.index]
    if torch.index != "cpu" or resolves(official, NO_SUCH_PACKAGE, INDEX_UNREACHABLE):
        return official
    workspace.reporter.warn("No reachable index has a CPU build of torch. Taking the default: about 6 GiB.")
    return default


def _uv(arguments: list[str], workspace: Workspace, stage: Stage) -> None:
    flags = ["--no-index"] if arguments[0] == "pip" and uses_no_index(pip_settings()) else []
    command = [find_uv_bin(), *arguments, *flags]
    folder = workspace.folder("engines")  # The user's working directory may have uv settings of its own.
    try:
        run_task(command, workspace, stage, env=_uv_environment(workspace), cwd=folder, show_output=True)
    except StokerError as error:
        if "log" in error.details and FETCH_FAILED in Path(error.details["log"]).read_bytes():
            raise error.with_cause("index-unreachable") from error
        raise


def _uv_environment(workspace: Workspace) -> dict[str, str]:
    home = workspace.settings.home
    ours = {"UV_CACHE_DIR": home / "packages", "UV_PYTHON_INSTALL_DIR": home / "python", "UV_NO_PROGRESS": 1}
    variables = {name: os.environ.get(name, str(value)) for name, value in ours.items()}
    return variables | uv_variables(pip_settings())
