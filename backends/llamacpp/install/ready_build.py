"""conda-forge's builds: installed in a minute, but older than our source, and slow on the CPU."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from launcher.backend import GIB, Environment, Job, StokerError, Version, Workspace, install_conda

from ... import common
from ..conversion import packing
from . import features, inventory
from .source_build import SourceBuild

NEWEST_RELEASE = 9222  # that the tests serve with; flags and replies change between releases
OLDEST_RELEASE = {"vulkan": 9222, "mps": 7880}
# The oldest release with machine code for each NVIDIA card. Most drivers cannot compile its PTX.
OLDEST_RELEASE_FOR_CUDA: dict[Version, int] = {
    **dict.fromkeys(((5, 0), (5, 2), (6, 0), (6, 1), (7, 0), (7, 5), (8, 0), (9, 0)), 8224),
    **dict.fromkeys(((10, 0), (10, 3), (12, 1)), 8224),
    **dict.fromkeys(((8, 6), (8, 9), (12, 0)), 7880),
}
# The dependency that marks a build for each kind of device. Those for CUDA have Vulkan too.
MARKS = {"cuda": r"cuda-version 12\.", "vulkan": "libvulkan-loader", "mps": "__osx"}
PLATFORMS = (("linux", "x86_64"), ("linux", "aarch64"), ("macos", "arm64"))
OLDEST_DRIVER = (12, 4)  # that can unpack its kernels


@dataclass(frozen=True)
class ReadyBuild(inventory.Build):
    oldest_release: int
    fallback: SourceBuild | None  # None if this machine cannot build
    disk_bytes = 2 * GIB
    is_ready = True

    @classmethod
    def for_job(cls, job: Job, fallback: SourceBuild | None) -> "ReadyBuild | None":
        """None if no package suits the job."""
        machine = job.machine
        api = inventory.api_for(job.device)
        oldest_release = OLDEST_RELEASE.get(api)
        if api == "cuda" and machine.driver_cuda >= OLDEST_DRIVER:
            oldest_release = OLDEST_RELEASE_FOR_CUDA.get(job.device.capability)
        if oldest_release is None or (machine.os, machine.arch) not in PLATFORMS:
            return None
        has_failed = any(isinstance(needs, ReadyBuild) for needs in job.failed_installs)
        build = cls(machine, api, oldest_release, fallback)
        if job.settings.from_source or has_failed or not build._knows_model(job):
            return None
        return build

    def _knows_model(self, job: Job) -> bool:
        model = job.model
        if model.weights.format != "gguf":
            is_compared = model.model_type in common.architectures("llamacpp-ready")
            return is_compared and packing.kept_format(model) != packing.NVFP4
        if model.pooling and not model.shape.caches:  # Older builds seldom run an encoder's head.
            return False
        if model.config["has_merged_gates"]:  # as newer converters write Qwen3.5
            return False
        installed = self.pick(job)
        release = installed.release if installed and installed.release else self.oldest_release
        return features.known_features(release).issuperset(features.features_of(model))

    @property
    def planned_release(self) -> int:
        return self.oldest_release

    @property
    def summary(self) -> str:
        return f"conda-forge's llama.cpp for {inventory.API_NAMES[self.api]} (a minute or two)"

    def folder_name(self) -> str:
        return f"llamacpp-{self.api}-ready-{inventory.portable_key(self.machine)}"

    def install(self, workspace: Workspace) -> Environment:
        try:
            return self._install(workspace, partial(self._fetch, workspace))
        except StokerError as error:
            # Our build would use the same Vulkan driver. For CUDA it gets a toolkit that suits the driver.
            lacks_driver = error.cause == "device-not-visible" and self.api != "cuda"
            if self.fallback is None or error.scope != "engine" or lacks_driver:
                raise
            workspace.reporter.warn(f"{error.message}\nBuilding it from source instead.")
        return self.fallback.install(workspace)

    def _fetch(self, workspace: Workspace, folder: Path) -> None:
        specs = [f"llama.cpp >={self.oldest_release},<={NEWEST_RELEASE}"]
        driver_cuda: Version = ()  # Without one, no build that needs CUDA is taken.
        if self.api == "cuda":
            driver_cuda = self.machine.driver_cuda
            specs.append("cuda-driver-dev")
            if self.machine.arch == "aarch64":
                specs.append("arm-variant * sbsa")  # The other variant is for Jetsons.
        with workspace.reporter.stage("install", f"Installing {self.summary}") as stage:
            install_conda(folder, specs, workspace, stage, driver_cuda, MARKS[self.api])
