"""The compilers for a build of llama.cpp: the machine's own where they suit, or else conda-forge's."""

from dataclasses import dataclass
from pathlib import Path

from launcher.backend import Job, Machine, StokerError, Version, dotted, find_nvcc

from .inventory import api_for

FETCHABLE_CUDA = ((12, 4), (12, 6), (12, 8), (12, 9), (13, 0))
# From each capability on: the first toolkit that knows the card.
FIRST_CUDA = {(5, 0): (12, 0), (10, 0): (12, 8), (10, 3): (12, 9), (11, 0): (13, 0), (12, 0): (12, 8)}
FIRST_CUDA |= {(12, 1): (12, 9)}
OLDEST_CARD_OF_CUDA_13 = (7, 5)
TEGRA = ((7, 2), (8, 7))  # Jetsons, for which only JetPack has a toolkit
COMPILER_RUNTIME = ("libstdcxx", "libgomp")
# A newer glslang accepts an extension that the optimiser in spirv-tools then rejects.
SHADER_COMPILER = ("shaderc 2025.5.*", "glslang 16.1.*")
VULKAN_TOOLS = (*SHADER_COMPILER, "spirv-headers", "libvulkan-headers", "libvulkan-loader")


@dataclass(frozen=True)
class Toolchain:
    tools: tuple[str, ...] = ()  # conda packages for the build; none if the machine has everything
    libraries: tuple[str, ...] = ()  # conda packages that the result needs
    cuda: Version = ()

    def cmake_settings(self, machine: Machine, tools: Path, libraries: Path) -> dict[str, object]:
        if not self.tools:
            # NVIDIA's installer leaves nvcc off PATH.
            return {"CMAKE_CUDA_COMPILER": find_nvcc()} if self.cuda else {}
        compiler = tools / "bin" / f"{machine.arch}-conda-linux-gnu"
        settings: dict[str, object] = {
            "CMAKE_C_COMPILER": f"{compiler}-gcc",
            "CMAKE_CXX_COMPILER": f"{compiler}-g++",
            "CMAKE_PREFIX_PATH": tools,
            "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
            "CMAKE_INSTALL_RPATH": f"$ORIGIN;$ORIGIN/../{libraries.name}/lib",
        }
        if self.cuda:
            settings["CMAKE_CUDA_COMPILER"] = tools / "bin/nvcc"
            settings["CMAKE_CUDA_HOST_COMPILER"] = f"{compiler}-g++"
        return settings


def choose_toolchain(job: Job) -> Toolchain:
    machine = job.machine
    api = api_for(job.device)
    compiler = f"gxx_linux-{'64' if machine.arch == 'x86_64' else machine.arch} 13.*"
    if api == "cuda":
        return _for_cuda(job)
    if api == "vulkan":
        return Toolchain((compiler, *VULKAN_TOOLS), (*COMPILER_RUNTIME, "libvulkan-loader"))
    if machine.compiler:
        return Toolchain()
    if machine.os == "macos":  # A compiler is no use without Apple's headers.
        message = "llamacpp must be built, and there is no C++ compiler."
        raise StokerError("compiler-missing", message, "Run `xcode-select --install`.")
    return Toolchain((compiler,), COMPILER_RUNTIME)


def knows_card(toolkit: Version, capability: Version) -> bool:
    is_dropped = toolkit >= (13,) and capability < OLDEST_CARD_OF_CUDA_13
    firsts = [first for card, first in FIRST_CUDA.items() if card <= capability]
    return bool(firsts) and toolkit >= firsts[-1] and not is_dropped


def _for_cuda(job: Job) -> Toolchain:
    machine = job.machine
    device = job.device
    if device.capability < min(FIRST_CUDA):
        message = f"llamacpp does not support the {device.name}, which is older than CUDA 12 allows."
        raise StokerError("device-unsupported", message, "Put a llama-server for this GPU on PATH.")

    def suits(toolkit: Version) -> bool:
        # Machine code runs on any driver of the toolkit's major version. From 12.8 on, it is compressed.
        oldest_driver = toolkit[:1] if toolkit < (12, 8) else max(toolkit[:1], (12, 4))
        return knows_card(toolkit, device.capability) and machine.driver_cuda >= oldest_driver

    if machine.compiler and suits(machine.cuda_toolkit):
        return Toolchain(cuda=machine.cuda_toolkit)
    if device.capability in TEGRA:
        message = f"llamacpp needs JetPack 6's CUDA toolkit to be built for the {device.name}."
        raise StokerError("toolkit-mismatch", message, "Run `sudo apt install g++ nvidia-jetpack`.")
    usable = list(filter(suits, FETCHABLE_CUDA))
    if not usable:
        driver = f"a CUDA {dotted(machine.driver_cuda)} driver"
        message = f"llamacpp does not support the {device.name} on {driver}."
        raise StokerError("driver-too-old", message, machine.driver_update)
    cuda = max((toolkit for toolkit in usable if toolkit <= machine.driver_cuda), default=usable[0])
    version = f"cuda-version {dotted(cuda)}.*"
    tools = (version, "cuda-nvcc", "cuda-cudart-dev", "cuda-driver-dev", "cuda-nvml-dev", "libcublas-dev")
    return Toolchain(tools, (version, "cuda-cudart", "cuda-driver-dev", "libcublas", *COMPILER_RUNTIME), cuda)
