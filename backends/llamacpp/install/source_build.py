"""Building llama-server from the pinned source, for this machine or for a profile."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.backend import (
    GIB,
    Environment,
    Job,
    Machine,
    StokerError,
    Version,
    Workspace,
    dotted,
    in_use,
    install_conda,
    make_venv,
    pins_of,
    run_task,
)

from . import binary, inventory
from .source_tree import COMMIT, PATCHES, REVISION, SourceDownload
from .toolchain import Toolchain, choose_toolchain, knows_card

PROGRAMS = ("llama-server", binary.QUANTIZER)
MEMORY_PER_JOB = {"cpu": GIB, "mps": GIB, "vulkan": 2 * GIB, "cuda": 2 * GIB}
MINUTES_ON_ONE_CORE = {"cpu": 10, "mps": 10, "vulkan": 22, "cuda": 67}
MINUTES_FOR_CPU_VARIANTS = 12
OFF = """
    BUILD_SHARED_LIBS LLAMA_BUILD_TESTS LLAMA_BUILD_EXAMPLES LLAMA_BUILD_APP
    LLAMA_USE_PREBUILT_UI LLAMA_OPENSSL GGML_CUDA_NCCL
""".split()
CPU_VARIANTS = ("BUILD_SHARED_LIBS", "GGML_BACKEND_DL", "GGML_CPU_ALL_VARIANTS")


@dataclass(frozen=True)
class SourceBuild(inventory.Build):
    toolchain: Toolchain
    is_ready = False

    @classmethod
    def for_job(cls, job: Job) -> "SourceBuild":
        """The build for a job's device. Raises if nothing is installed and no toolchain suits."""
        toolchain = Toolchain() if cls.pick(job) else choose_toolchain(job)
        return cls(job.machine, inventory.api_for(job.device), toolchain)

    @property
    def summary(self) -> str:
        """The plan's line. For a profile it describes the build that that machine would make itself."""
        return self._describe(with_variants=False)

    def minutes(self, with_variants: bool = False) -> int:
        on_one_core = MINUTES_ON_ONE_CORE[self.api] + (MINUTES_FOR_CPU_VARIANTS if with_variants else 0)
        return max(2, round(on_one_core / self._jobs))

    @property
    def disk_bytes(self) -> int:
        if not self.toolchain.tools:
            return GIB
        return 5 * GIB if self.toolchain.cuda else 3 * GIB

    def folder_name(self) -> str:
        key = inventory.native_key(self.machine)
        if self._is_portable:
            key = inventory.any_cpu_key() if self.api == "cpu" else inventory.portable_key(self.machine)
        return f"llamacpp-{self.api}-{REVISION}-{key}"

    def install(self, workspace: Workspace) -> Environment:
        def fill(folder: Path) -> None:
            source = SourceDownload().install(workspace)
            with in_use(source.executable.parents[1]), _compiler_folder(folder) as tools:
                try:
                    self._build(source.executable.parent, folder, Path(tools), workspace)
                except StokerError as error:
                    if error.scope == "host":
                        raise
                    # The usual advice for a failed compile is about torch's kernels.
                    raise error.with_cause("install-failed") from None

        return self._install(workspace, fill)

    @property
    def _is_portable(self) -> bool:
        """Whether it must run on other CPUs than this one, as a build for a profile must."""
        return self.machine.is_profile and (self.api != "cpu" or sys.platform == "linux")

    @property
    def _has_cpu_variants(self) -> bool:
        """Whether it has a library for each CPU generation. llama.cpp loads the best as it starts."""
        return self._is_portable and sys.platform == "linux"

    @property
    def _jobs(self) -> int:
        cores = self.machine.cores + self.machine.efficiency_cores
        return max(1, min(cores, self.machine.memory_free // MEMORY_PER_JOB[self.api]))

    def _describe(self, with_variants: bool) -> str:
        target = f"{inventory.API_NAMES[self.api]} {dotted(self.toolchain.cuda)}".strip()
        if with_variants:
            target = "any CPU" if self.api == "cpu" else f"{target} and any CPU"
        compiler = " with conda-forge's compiler" if self.toolchain.tools else ""
        minutes = self.minutes(with_variants)
        return f"llama.cpp {COMMIT}, built for {target}{compiler} (some {minutes} minutes)"

    def _build(self, upstream: Path, folder: Path, tools: Path, workspace: Workspace) -> None:
        libraries = folder / "libraries"
        if self.toolchain.tools:
            with workspace.reporter.stage("install", "Fetching a compiler from conda-forge") as stage:
                install_conda(tools, self.toolchain.tools, workspace, stage, self.machine.driver_cuda)
                install_conda(libraries, self.toolchain.libraries, workspace, stage, self.machine.driver_cuda)
        settings = self._settings() | self.toolchain.cmake_settings(self.machine, tools, libraries)
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        jobs = min(self._jobs, os.cpu_count() or 1)  # A profile's cores are another machine's.
        work = folder / "work"
        tree = shutil.copytree(upstream, work / "tree")
        title = f"Installing {self._describe(self._has_cpu_variants)}"
        with workspace.reporter.stage("build", title) as stage:
            python = make_venv(work / "cmake", pins_of("llamacpp", Machine.python), workspace, stage)
            path = [str(python.parent), str(tools / "bin"), os.environ.get("PATH", os.defpath)]
            commands = [[str(python), "-I", "-m", "patch_ng", "-d", str(tree), str(file)] for file in PATCHES]
            commands.append(["cmake", "-S", str(tree), "-B", str(work / "out"), "-G", "Ninja", *definitions])
            commands.append(["ninja", "-C", str(work / "out"), f"-j{jobs}", *PROGRAMS])
            stage.detail = ""
            for command in commands:
                run_task(command, workspace, stage, env={"PATH": os.pathsep.join(path)})
        (folder / "bin").mkdir()
        built = work / "out/bin"
        for file in [*(built / name for name in PROGRAMS), *built.glob("lib*.so*")]:
            file.rename(folder / "bin" / file.name)
        shutil.rmtree(work)

    def _settings(self) -> dict[str, object]:
        settings: dict[str, object] = {"CMAKE_BUILD_TYPE": "Release", **dict.fromkeys(OFF, "OFF")}
        settings["GGML_NATIVE"] = "OFF" if self._is_portable else "ON"
        if self._has_cpu_variants:
            settings |= dict.fromkeys(CPU_VARIANTS, "ON")
            # The libraries lie beside the programs, wherever the install is moved.
            settings |= {"CMAKE_BUILD_WITH_INSTALL_RPATH": "ON", "CMAKE_INSTALL_RPATH": "$ORIGIN"}
            if not self.toolchain.tools:  # The machine's own CUDA toolkit stays where it is.
                settings["CMAKE_INSTALL_RPATH_USE_LINK_PATH"] = "ON"
        if self.api == "vulkan":
            settings["GGML_VULKAN"] = "ON"
        if self.api == "cuda":
            capabilities = sorted({card.capability for card in self.machine.accelerators})
            cards = [card for card in capabilities if knows_card(self.toolchain.cuda, card)]
            settings |= {"GGML_CUDA": "ON", "CMAKE_CUDA_ARCHITECTURES": ";".join(map(_machine_code, cards))}
        return settings


def _compiler_folder(install: Path) -> TemporaryDirectory[str]:
    """A folder for conda's compilers, which break on a path with spaces: in `install`, or else in /tmp."""
    is_plain = re.fullmatch(r"[\w./+-]+", str(install))
    return TemporaryDirectory(prefix="stoker-compiler-", dir=install if is_plain else None)


def _machine_code(capability: Version) -> str:
    """CMake's name for machine code without PTX, which a driver older than the toolkit cannot compile."""
    return f"{capability[0]}{capability[1]}-real"
