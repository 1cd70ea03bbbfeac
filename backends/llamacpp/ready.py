"""conda-forge's builds: installed in a minute, but older than our source, and slow on the CPU."""

from dataclasses import dataclass
from pathlib import Path

from launcher.backend import GIB, DeviceKind, Environment, Job, Machine, Workspace, install_conda

from .. import common
from . import installs
from .binary import LlamaServer

# The oldest release that is taken, and the dependency that marks a build for each kind of device.
PACKAGES = {
    "cuda": ("llama.cpp >=7880", r"cuda-version 12\."),
    "vulkan": ("llama.cpp >=9222", "libvulkan-loader"),
    "mps": ("llama.cpp >=7880", "__osx"),
}
PLATFORMS = (("linux", "x86_64"), ("macos", "arm64"))
# It has machine code for these cards. For others it has none, or PTX, which most drivers cannot compile.
CAPABILITIES = ((8, 6), (8, 9), (12, 0))
OLDEST_DRIVER = (12, 4)  # that can unpack its kernels


@dataclass(frozen=True)
class ReadyBuild:
    machine: Machine
    api: DeviceKind
    disk_bytes: int = 2 * GIB

    @classmethod
    def for_job(cls, job: Job) -> "ReadyBuild | None":
        machine, model, api = job.machine, job.model, installs.api_for(job.device)
        has_kernels = job.device.capability in CAPABILITIES and machine.driver_cuda >= OLDEST_DRIVER
        exists = (
            api in PACKAGES and (machine.os, machine.arch) in PLATFORMS and (api != "cuda" or has_kernels)
        )
        knows_model = model.model_type in common.architectures("llamacpp-ready")
        return cls(machine, api) if exists and knows_model and not job.settings.from_source else None

    @property
    def summary(self) -> str:
        return f"conda-forge's llama.cpp for {installs.API_NAMES[self.api]} (a minute or two)"

    def pick(self, job: Job) -> LlamaServer | None:
        return installs.pick(job, accepts_ready=True)

    def future_executable(self, home: Path) -> Path:
        return installs.folder_for(home, self.machine, self.api, is_ready=True) / installs.EXECUTABLE

    def install(self, workspace: Workspace) -> Environment:
        folder = self.future_executable(workspace.settings.home).parents[1]

        def fill() -> None:
            spec, dependency = PACKAGES[self.api]
            specs = [spec, "cuda-driver-dev"] if self.api == "cuda" else [spec]
            with workspace.reporter.stage("install", f"Installing {self.summary}") as stage:
                install_conda(folder, specs, workspace, stage, self.machine.driver_cuda, dependency)

        return installs.install(folder, self.machine, self.api, workspace, fill)
