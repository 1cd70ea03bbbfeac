"""Building llama-server for this CPU, and its GPU where the toolchain is there."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.backend import (
    GIB,
    UNOPTIMISED,
    DeviceKind,
    Environment,
    Job,
    Machine,
    Settings,
    StokerError,
    Workspace,
    digest,
    dotted,
    find_nvcc,
    finished_installs,
    in_use,
    install_once,
    make_venv,
    pins_of,
    run_task,
)

from . import binary
from .source import COMMIT, Source

PROGRAMS = ("llama-server", binary.QUANTIZER)
OLDEST_TOOLKIT = (12,)
FIRST_RUN_SECONDS = 120  # Metal compiles its shaders then
MEMORY_PER_JOB = {"cpu": GIB, "mps": GIB, "cuda": 3 * GIB}
OFF = """
    BUILD_SHARED_LIBS LLAMA_BUILD_TESTS LLAMA_BUILD_EXAMPLES LLAMA_BUILD_APP
    LLAMA_USE_PREBUILT_UI LLAMA_OPENSSL
""".split()
HOW_TO_GET = "Run `sudo apt install g++`, or put a llama-server on PATH: Homebrew and upstream have builds."


@dataclass(frozen=True)
class NativeBuild:
    machine: Machine
    kind: DeviceKind
    disk_bytes: int = GIB

    @property
    def summary(self) -> str:
        return f"llama.cpp {COMMIT}, built here for {self.kind} (some minutes)"

    def pick(self, job: Job) -> binary.LlamaServer | None:
        """Ours first. An unoptimised build is used only for a GGUF file, or with --backend."""
        is_wanted = job.model.weights.format == "gguf" or job.settings.backend is not None
        usable = [
            found
            for found in job.environments
            if isinstance(found, binary.LlamaServer)
            and self.kind in ("cpu", found.accelerator)
            and (is_wanted or self.kind != "cpu" or UNOPTIMISED not in found.features)
        ]
        return min(usable, key=lambda found: found.folder is None, default=None)

    def require_toolchain(self, job: Job) -> None:
        machine = self.machine
        if not machine.compiler:
            raise StokerError(
                "compiler-missing", "llamacpp must be built, and there is no C++ compiler.", HOW_TO_GET
            )
        has_toolkit = OLDEST_TOOLKIT <= machine.cuda_toolkit[:1] <= machine.driver_cuda[:1]
        is_dropped = machine.cuda_toolkit >= (13,) and job.device.capability < (7, 5)
        if self.kind == "rocm" or (self.kind == "cuda" and (not has_toolkit or is_dropped)):
            message = f"llamacpp has no build for the {job.device.name}, and no toolkit to make one."
            raise StokerError("device-unsupported", message, "Put a llama-server for this GPU on PATH.")

    def future_executable(self, home: Path) -> Path:
        return home / "engines" / f"llamacpp-{self.kind}-{_machine_key(self.machine)}" / "bin" / PROGRAMS[0]

    def install(self, workspace: Workspace) -> Environment:
        if self.machine.is_profile and self.kind != "cpu":
            message = "A GPU build of llama.cpp is made on its own machine."
            raise StokerError("install-failed", message, "Leave out --profile.")
        source = Source().install(workspace)
        executable = self.future_executable(workspace.settings.home)
        folder = executable.parents[1]

        def fill() -> dict[str, Any]:
            with in_use(source.executable.parents[1]):
                self._build(source.executable.parent, folder, workspace)
            if not (server := binary.examine(executable, self.machine, FIRST_RUN_SECONDS)):
                raise StokerError("install-failed", "The new llama-server does not run.", HOW_TO_GET)
            return {
                "executable": f"bin/{PROGRAMS[0]}",
                "accelerator": server.accelerator,
                "features": sorted(server.flags),  # format 1's name for them
            }

        return _from_record(folder, install_once(folder, workspace, fill))

    def _build(self, tree: Path, folder: Path, workspace: Workspace) -> None:
        work, machine = folder / "work", self.machine
        jobs = max(1, min(machine.cores, machine.memory_free // MEMORY_PER_JOB[self.kind]))
        env = {"PATH": os.pathsep.join([str(work / "tools/bin"), os.environ.get("PATH", os.defpath)])}
        settings = {"CMAKE_BUILD_TYPE": "Release", "GGML_NATIVE": "ON", **dict.fromkeys(OFF, "OFF")}
        if self.kind == "cuda":
            settings |= {"GGML_CUDA": "ON", "CMAKE_CUDA_ARCHITECTURES": "native"}
            settings["CMAKE_CUDA_COMPILER"] = str(find_nvcc())  # NVIDIA's installer leaves it off PATH.
        configure = ["cmake", "-S", str(tree), "-B", str(work / "out"), "-G", "Ninja"]
        configure += [f"-D{name}={value}" for name, value in settings.items()]
        with workspace.reporter.stage("build", f"Building llama.cpp {COMMIT} for this machine") as stage:
            make_venv(work / "tools", pins_of("llamacpp", machine.python), workspace, stage)
            stage.detail = ""
            for command in (configure, ["ninja", "-C", str(work / "out"), f"-j{jobs}", *PROGRAMS]):
                run_task(command, workspace, stage, env=env)
        (folder / "bin").mkdir()
        for name in PROGRAMS:
            (work / "out/bin" / name).rename(folder / "bin" / name)
        shutil.rmtree(work)


def find_builds(machine: Machine, settings: Settings) -> Iterator[binary.LlamaServer]:
    for folder, record in finished_installs(settings, f"llamacpp-*-{_machine_key(machine)}"):
        yield _from_record(folder, record)


def _from_record(folder: Path, record: dict[str, Any]) -> binary.LlamaServer:
    executable, flags = folder / record["executable"], frozenset(record["features"])
    return binary.LlamaServer(executable, binary.PACKAGES, record["accelerator"], folder=folder, flags=flags)


def _machine_key(machine: Machine) -> str:
    """A native build dies of an illegal instruction on an older CPU, and STOKER_HOME may be shared."""
    cards = sorted({dotted(card.capability) for card in machine.accelerators} - {""})
    return digest((COMMIT, machine.arch, machine.cpu, *sorted(machine.cpu_flags), *cards))
