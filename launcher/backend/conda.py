"""Programs and libraries from conda-forge, without conda and without root."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from platformdirs import user_config_path

from launcher.errors import StokerError, usage_error
from launcher.files import read_user_text
from launcher.flags import options
from launcher.process.kept import worker_command
from launcher.process.task import run_task
from launcher.report import Stage
from launcher.units import Version, dotted
from launcher.workers.messages import UNREACHABLE
from launcher.workspace import Workspace

CHANNEL = "conda-forge"


def install_conda(
    prefix: Path,
    specs: Sequence[str],
    workspace: Workspace,
    stage: Stage,
    driver_cuda: Version = (),
    built_with: str | None = None,
) -> None:
    """Install conda-forge's packages into `prefix`.

    Of the first package, the newest build is taken that can be installed here and has a dependency that
    matches the pattern `built_with`.
    """
    cache = workspace.folder("packages", "conda")
    flags = options(prefix=prefix, cache=cache, cuda=dotted(driver_cuda) or None, built_with=built_with)
    command = [*worker_command(sys.executable, "conda_install"), *flags, *specs]
    try:
        run_task(command, workspace, stage, env={"CHANNEL": channel()})
    except StokerError as error:
        if error.returncode != UNREACHABLE:
            raise
        unreachable = error.with_cause("index-unreachable")
        unreachable.fix = "Check the network and HTTPS_PROXY, or set CONDA_CHANNEL_ALIAS to a mirror."
        raise unreachable from error


def channel() -> str:
    """conda-forge, or the mirror of it that conda or mamba is set to use. py-rattler reads pixi's itself."""
    settings = _conda_settings()
    try:
        if mirrors := (settings.get("mirrored_channels") or {}).get(CHANNEL):
            return str(mirrors[0])
        bases = (
            os.environ.get("CONDA_CHANNEL_ALIAS"),
            os.environ.get("MAMBA_CHANNEL_ALIAS"),
            (settings.get("custom_channels") or {}).get(CHANNEL),
            settings.get("channel_alias"),
        )
        listed = (entry.rstrip("/") for entry in settings.get("channels") or ())
        named = next((entry for entry in listed if entry.endswith(f"/{CHANNEL}")), CHANNEL)
        return next((f"{base.rstrip('/')}/{CHANNEL}" for base in bases if base), named)
    except (AttributeError, TypeError, KeyError) as error:
        fix = "Check it with `conda config --validate`."
        raise usage_error("A channel in conda's settings is not written as conda expects.", fix) from error


def _conda_settings() -> dict[str, Any]:
    import yaml  # A plan does not need it.

    files = [Path("/etc/conda/.condarc"), user_config_path("conda") / ".condarc"]
    files += [Path.home() / name for name in (".condarc", ".mambarc")]
    files += [Path(os.environ[name]) for name in ("CONDARC", "MAMBARC") if os.environ.get(name)]
    settings: dict[str, Any] = {}
    for path in filter(os.path.isfile, files):
        try:
            settings |= yaml.safe_load(read_user_text(path, "conda settings")) or {}
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise usage_error(f"{path} is not a table of YAML.", "Correct it, or remove it.") from error
    return settings
