"""Finding MindIE: a .run package or image under the Ascend folder, or its wheel."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.backend import Environment, Job, StokerError, Workspace, ascend_folders

DAEMON = "mindie/latest/mindie-service/bin/mindieservice_daemon"
WHEEL_COMMAND = "mindie_llm_server"
HOW_TO_GET = "Install MindIE from Huawei, or use --backend transformers."


@dataclass(frozen=True)
class MindieInstall(Environment):
    model_types: frozenset[str] = frozenset()  # empty if they are not known


class InstalledMindie:
    summary = "MindIE"
    disk_bytes = 0

    def pick(self, job: Job) -> MindieInstall | None:
        found = next((found for found in job.environments if isinstance(found, MindieInstall)), None)
        is_in_profile = job.machine.is_profile and job.machine.mindie
        return found or (MindieInstall(self.future_executable(Path())) if is_in_profile else None)

    def future_executable(self, home: Path) -> Path:
        return Path("/usr/local/Ascend", DAEMON)

    def install(self, workspace: Workspace) -> Environment:
        raise StokerError("engine-not-found", "Stoker cannot install MindIE.", HOW_TO_GET)


def find() -> Iterator[Environment]:
    roots = ascend_folders()
    bases = (*roots, Path("/opt"))
    folders = [base / name / "atb_llm/models" for base in bases for name in ("atb-models", "llm_model")]
    model_types = frozenset(model.name for folder in folders for model in folder.glob("*") if model.is_dir())
    programs = [root / DAEMON for root in roots]
    programs += [Path(on_path)] if (on_path := shutil.which(WHEEL_COMMAND)) else []
    for program in filter(Path.is_file, programs):
        yield MindieInstall(program, accelerator="npu", model_types=model_types)


def stock_config(environment: Environment) -> Path:
    return _package(environment) / "conf/config.json"


def own_scripts(environment: Environment) -> list[Path]:
    return [_package(environment) / "set_env.sh"] if environment.executable.name == WHEEL_COMMAND else []


def _package(environment: Environment) -> Path:
    prefix = environment.executable.parent.parent
    is_wheel = environment.executable.name == WHEEL_COMMAND
    return next(prefix.glob("lib*/python*/*-packages/mindie_llm"), prefix) if is_wheel else prefix
