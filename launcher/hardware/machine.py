"""The facts about a machine that planning needs."""

import re
import sys
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from launcher.units import GIB, Version, dotted, size

DeviceKind = Literal["cpu", "cuda", "rocm", "npu", "mps", "vulkan"]  # vulkan: a GPU of any other maker

BFLOAT16_CPU_FLAGS = frozenset({"avx512_bf16", "amx_bf16", "bf16"})
ROCM_WITHOUT_BFLOAT16 = re.compile(r"gfx(8..|90[0-6c]|10..)")
# Jetsons and the GB10; and the GPUs inside AMD's processors.
INTEGRATED_CAPABILITIES = ((5, 3), (6, 2), (7, 2), (8, 7), (11, 0), (12, 1))
INTEGRATED_GFX = re.compile(r"gfx(90[29c]|103[3567]|1103|115.)")
# Cards that are sold for a laptop, a desktop or a workstation; and words that mark a server's variant.
PERSONAL_CARD = re.compile(r"GeForce|TITAN|Quadro|Radeon|Laptop|\b(RTX|GTX|Arc|MX ?\d+|T\d{3,4})\b", re.I)
LAPTOP_CHIP = re.compile(r"Laptop|Max-Q|Mobile|\bMX ?\d|\bRX \d{3,4}[MS]\b|\bArc.* A\d{3}M\b", re.I)
SERVER_VARIANT = re.compile(r"Server|Instinct|Data Center|\bMI\d|\bV\d{3}\b", re.I)

# The first pattern that matches a chip's name gives its family. "910B" alone is not a 910B1.
ASCEND_FAMILIES = {
    r"910B\d.*": "a2",
    r"910(_93\d\d)?": "a3",
    r"910(A|B|Pro[AB]|PremiumA)": "910",
    r"310P\d?": "310p",
    r"310B\d?": "310b",
    r"310": "310",
    r"950.*": "950",
}
ASCEND_WITH_BFLOAT16 = ("a2", "a3", "950")


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    name: str
    memory_total: int
    memory_free: int
    selector: str = "0"  # what CUDA_VISIBLE_DEVICES, or its like, calls this device
    capability: Version = ()  # NVIDIA's compute capability
    gfx: str = ""  # AMD's instruction set
    partition: bool = False  # a MIG instance: a process can use only one
    integrated: bool = False  # its memory is part of the host's
    bandwidth: int = 0  # of its memory, in bytes a second; 0: as its name suggests
    memory_withheld: int = 0  # free too, but beyond --max-memory or this model's share

    @property
    def memory_unused(self) -> int:
        """All that is free, as the driver reports it."""
        return self.memory_free + self.memory_withheld

    @property
    def uses_main_memory(self) -> bool:
        return self.kind == "cpu" or self.integrated

    @property
    def is_integrated_chip(self) -> bool:
        is_apu = bool(INTEGRATED_GFX.fullmatch(self.gfx))
        return self.kind == "mps" or is_apu or self.capability in INTEGRATED_CAPABILITIES

    @property
    def is_for_data_centres(self) -> bool:
        """Whether this is a server's accelerator. An NVIDIA or AMD card that is not known counts as one."""
        if SERVER_VARIANT.search(self.name):
            return self.kind != "cpu"
        is_personal = self.kind in ("cpu", "mps", "vulkan") or self.integrated
        return not (is_personal or PERSONAL_CARD.search(self.name))

    @property
    def ascend_family(self) -> str | None:
        chip = self.name.removeprefix("Ascend").strip()
        matches = (family for name, family in ASCEND_FAMILIES.items() if re.fullmatch(name, chip, re.I))
        return next(matches, None) if self.kind == "npu" else None


@dataclass(frozen=True)
class Problem:
    cause: str
    message: str
    fix: str


@dataclass(frozen=True)
class Machine:
    memory_total: int
    memory_free: int
    name: str = "this machine"
    is_profile: bool = False
    os: Literal["linux", "macos"] = "linux"
    arch: str = "x86_64"
    wsl: bool = False
    python: Version = sys.version_info[:2]
    cpu: str = "CPU"
    cores: int = 1  # physical cores that this process may keep busy, without efficiency cores
    cpu_flags: frozenset[str] = frozenset()
    shm: int | None = None
    disk_free: int | None = None
    download_disk_free: int | None = None  # None when the Hub cache is on the same disk as STOKER_HOME
    accelerators: tuple[Device, ...] = ()
    driver: str | None = None
    driver_cuda: Version = ()  # the newest CUDA that the driver runs
    cuda_toolkit: Version = ()
    rocm: Version = ()
    cann: str | None = None
    mindie: str | None = None
    compiler: bool = True
    python_headers: bool = True
    container_runtime: Literal["docker", "podman"] | None = None
    unusable: tuple[Problem, ...] = ()  # accelerators that are present but cannot be used
    vulkan_driver: bool = True  # for AMD's or Intel's GPUs
    efficiency_cores: int = 0  # They help a compiler, and would slow a model down.
    memory_withheld: int = 0  # as for a `Device`
    in_cluster: bool = False  # a node that serves many people, whatever its cards are
    is_pod: bool = False  # This process runs in one.

    @property
    def host(self) -> Device:
        withheld = self.memory_withheld
        return Device("cpu", self.cpu, self.memory_total, self.memory_free, memory_withheld=withheld)

    def shares_with_desktop(self, device: Device) -> bool:
        """Whether a desktop and its programs probably have no other memory than this device's."""
        return device.uses_main_memory or self.wsl or bool(LAPTOP_CHIP.search(device.name))

    def margin(self, device: Device) -> int:
        """The memory to leave free on this device, for other programs and for errors of the estimate."""
        if device.integrated:
            return max(GIB, device.memory_total // 4)
        if self.shares_with_desktop(device):
            return max(GIB, min(device.memory_total // 4, 4 * GIB))
        return max(GIB, device.memory_total // (25 if device.is_for_data_centres else 12))

    def has_bfloat16(self, device: Device) -> bool:
        match device.kind:
            case "cpu":
                return bool(self.cpu_flags & BFLOAT16_CPU_FLAGS)
            case "cuda":
                return device.capability >= (8, 0)
            case "rocm":
                return not ROCM_WITHOUT_BFLOAT16.fullmatch(device.gfx)
            case "npu":
                return device.ascend_family in ASCEND_WITH_BFLOAT16
            case "mps":
                return not re.search(r"\bM1\b", device.name)
            case "vulkan":
                return False

    @property
    def driver_update(self) -> str:
        if self.wsl:
            return "Update the NVIDIA driver in Windows, never inside WSL, then run `wsl --shutdown`."
        return "Update the NVIDIA driver, then reboot."

    def toolkit_mismatch(self, torch_cuda: Version) -> str | None:
        """Why the toolkit cannot build kernels for this torch, if it cannot. torch does not check that."""
        toolkit = self.cuda_toolkit
        if toolkit and torch_cuda and toolkit[0] != torch_cuda[0]:
            return f"The CUDA toolkit is {dotted(toolkit)}, and torch is built for CUDA {dotted(torch_cuda)}."
        return None

    def describe(self) -> str:
        host = f"{self.cores} cores, {size(self.host.memory_unused)} of {size(self.memory_total)} RAM free"
        if not self.accelerators:
            return f"{self.cpu}, {host}"
        groups = [list(alike) for _, alike in groupby(self.accelerators, lambda d: (d.name, d.memory_total))]
        return "; ".join([*map(_describe_alike, groups), host])


def _describe_alike(cards: list[Device]) -> str:
    first = cards[0]
    least = size(min(card.memory_unused for card in cards))
    most = size(max(card.memory_unused for card in cards))
    name = first.name if len(cards) == 1 else f"{len(cards)} x {first.name}"
    free = least if least == most else f"{least} to {most}"
    shared = ", shared with the CPU" if first.integrated else ""
    return f"{name}, {free} of {size(first.memory_total)} free{shared}"
