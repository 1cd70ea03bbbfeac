"""Which build of torch a machine can run."""

import re
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet

from launcher.backend.job import Job
from launcher.errors import StokerError
from launcher.hardware.machine import DeviceKind, Machine
from launcher.units import GIB, Version, dotted


@dataclass(frozen=True)
class TorchBuild:
    version: str
    kind: DeviceKind = "cpu"
    index: str | None = None  # the name of PyTorch's own index; None takes the default wheel
    cuda: Version = ()
    oldest_card: Version = (5, 0)  # compute capabilities
    too_new_card: Version = (99,)
    companions: tuple[str, ...] = ()
    newest_python: Version = (3, 14)

    def __str__(self) -> str:
        flavour = f"CUDA {dotted(self.cuda)}" if self.cuda else self.index or self.kind
        return f"torch {self.version} ({flavour})"


# Best first. A driver runs any CUDA of its own major version.
CUDA_BUILDS = (
    TorchBuild("2.13.0", "cuda", cuda=(13, 0), oldest_card=(7, 5)),
    TorchBuild("2.14.0", "cuda", cuda=(13, 0), oldest_card=(7, 5)),
    TorchBuild("2.10.0", "cuda", cuda=(12, 8), oldest_card=(7, 0)),
    TorchBuild("2.7.1", "cuda", cuda=(12, 6), too_new_card=(10,), newest_python=(3, 13)),
    TorchBuild("2.7.1", "cuda", "cu118", cuda=(11, 8), too_new_card=(10,), newest_python=(3, 13)),
)
TORCH_BYTES = {"cuda": 6 * GIB, "rocm": 14 * GIB, "npu": 2 * GIB, "cpu": GIB, "mps": GIB}  # on disk
CPU_BUILD = TorchBuild("2.13.0", index="cpu")
MACOS_BUILD = TorchBuild("2.13.0", "mps")
ROCM_BUILD = TorchBuild("2.13.0", "rocm", "rocm7.1")
ROCM_CHIPS = """
    gfx900 gfx906 gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201
""".split()
ARM_CARDS = ((8, 0), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1))  # so no Jetson Orin
# From CANN's version: torch, torch_npu and the newest Python, as Huawei's table pairs them.
NPU_BUILDS = {
    "8.0.rc1": ("2.2.0", "2.2.0", (3, 10)),
    "8.0.rc2": ("2.3.1", "2.3.1", (3, 10)),
    "8.0.rc3": ("2.4.0", "2.4.0", (3, 11)),
    "8.0.0": ("2.4.0", "2.4.0.post2", (3, 11)),
    "8.1.rc1": ("2.5.1", "2.5.1", (3, 11)),
    "8.2.rc1": ("2.6.0", "2.6.0", (3, 11)),
    "8.3.rc1": ("2.8.0", "2.8.0", (3, 11)),
    "8.5.0": ("2.9.0", "2.9.0", (3, 11)),
    "9.0.0": ("2.10.0", "2.10.0", (3, 12)),
}


def choose_torch(job: Job, allowed: SpecifierSet) -> TorchBuild | None:
    """The build of torch for the job's device. None if `allowed` excludes the only one we know."""
    if job.device.kind == "cuda":
        return _for_cuda(job, allowed)
    if job.device.kind == "npu":
        build = _for_npu(job.machine)
    elif job.device.kind == "rocm":
        build = _for_rocm(job)
    else:
        build = MACOS_BUILD if job.machine.os == "macos" else CPU_BUILD
    return build if build.version in allowed else None


def _for_cuda(job: Job, allowed: SpecifierSet) -> TorchBuild:
    machine = job.machine
    device = job.device
    builds = [build for build in CUDA_BUILDS if build.version in allowed]
    builds = [build for build in builds if build.oldest_card <= device.capability < build.too_new_card]
    if machine.arch == "aarch64":
        is_known = device.capability in ARM_CARDS
        builds = [_on_arm(build) for build in builds if is_known and build.cuda >= (12, 8)]
    if not builds:
        message = f"{job.engine} needs torch{allowed}, of which no known build runs on the {device.name}."
        raise StokerError("device-unsupported", message)
    for build in builds:
        if build.cuda[:1] <= machine.driver_cuda[:1]:
            return build
    present = dotted(machine.driver_cuda)
    message = f"{job.engine} needs a driver for CUDA {builds[-1].cuda[0]}, and this one stops at {present}."
    raise StokerError("driver-too-old", message, machine.driver_update)


def _on_arm(build: TorchBuild) -> TorchBuild:
    """The same build for Arm. Before CUDA 13, the default Arm wheel is for the CPU only."""
    return build if build.cuda >= (13,) else replace(build, index=f"cu{build.cuda[0]}{build.cuda[1]}")


def _for_rocm(job: Job) -> TorchBuild:
    if job.device.gfx and job.device.gfx not in ROCM_CHIPS:
        message = f"{job.engine} needs torch, whose build for ROCm has no code for {job.device.gfx}."
        fix = f"{job.suggest_engine('vulkan')}, or give --engine-python."
        raise StokerError("device-unsupported", message, fix)
    return ROCM_BUILD


def _for_npu(machine: Machine) -> TorchBuild:
    release = ".".join(re.split(r"[.-]", (machine.cann or "").lower())[:3])
    if release not in NPU_BUILDS:
        found = "CANN is not installed"
        if machine.cann:
            found = f"No torch_npu is known to match CANN {machine.cann}"
        fix = f"Install CANN {', '.join(NPU_BUILDS).upper()}, or bring a torch_npu with --engine-python."
        raise StokerError("dependency-conflict", f"{found}.", fix)
    torch, plugin, python = NPU_BUILDS[release]
    # torch_npu imports these without declaring them, and CANN's own tools need NumPy 1.
    companions = (f"torch-npu=={plugin}", "numpy<2", "attrs", "decorator", "pyyaml", "scipy", "setuptools<81")
    build = TorchBuild(torch, "npu", companions=companions, newest_python=python)
    return replace(build, index="cpu") if machine.arch == "x86_64" else build
