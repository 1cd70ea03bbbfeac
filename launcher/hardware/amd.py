"""AMD GPUs, from the kernel's own description of them: no ROCm tool is needed."""

import os
import re
from dataclasses import replace
from pathlib import Path

from launcher.hardware.host import read_numbers, select_visible, visible
from launcher.hardware.machine import Device, Machine, Problem
from launcher.process.probe import read
from launcher.units import GIB, parse_version

SMALLEST_USEFUL_MEMORY = 3 * GIB
FEWEST_USEFUL_SIMDS = 16  # The GPU inside a desktop Ryzen has four, and is slower than the CPU.
# By PCI id and revision. The kernel names only some server cards.
CARDS = {
    (0x731F, 0xC1): "RX 5700 XT", (0x731F, 0xC4): "RX 5700", (0x73A3, 0x00): "Pro W6800",
    (0x73A5, 0xC0): "RX 6950 XT", (0x73AF, 0xC0): "RX 6900 XT", (0x73BF, 0xC0): "RX 6900 XT",
    (0x73BF, 0xC1): "RX 6800 XT", (0x73BF, 0xC3): "RX 6800", (0x73DF, 0xC0): "RX 6750 XT",
    (0x73DF, 0xC1): "RX 6700 XT", (0x73DF, 0xC5): "RX 6700 XT", (0x73EF, 0xC1): "RX 6650 XT",
    (0x73FF, 0xC1): "RX 6600 XT", (0x73FF, 0xC7): "RX 6600", (0x7448, 0x00): "Pro W7900",
    (0x744A, 0x00): "Pro W7900 Dual Slot", (0x744C, 0xC8): "RX 7900 XTX", (0x744C, 0xCC): "RX 7900 XT",
    (0x744C, 0xCE): "RX 7900 GRE", (0x744C, 0xCF): "RX 7900M", (0x745E, 0xCC): "Pro W7800",
    (0x747E, 0xC8): "RX 7800 XT", (0x747E, 0xFF): "RX 7700 XT", (0x7480, 0xC0): "RX 7600 XT",
    (0x7480, 0xC1): "RX 7700S", (0x7480, 0xC3): "RX 7600S", (0x7480, 0xCF): "RX 7600",
    (0x7550, 0xC0): "RX 9070 XT", (0x7550, 0xC3): "RX 9070", (0x7551, 0xC0): "AI PRO R9700",
    (0x7590, 0xC0): "RX 9060 XT", (0x7590, 0xC7): "RX 9060",
}  # fmt: skip
# The GPUs inside a processor, by their instruction set and their number of SIMDs: two in a compute unit.
INTEGRATED = {
    ("gfx1035", 24): "680M", ("gfx1103", 24): "780M", ("gfx1103", 16): "760M", ("gfx1150", 32): "890M",
    ("gfx1150", 24): "880M", ("gfx1151", 80): "8060S", ("gfx1151", 64): "8050S",
}  # fmt: skip
MESA_NAMES = "usr/share/libdrm/amdgpu.ids"


def detect(machine: Machine, root: Path) -> Machine:
    nodes = sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*"), key=lambda node: int(node.name))
    properties = [read_numbers(node / "properties") for node in nodes]
    gpus = [gpu for gpu in properties if gpu.get("gfx_target_version")]
    entries = visible("ROCR_VISIBLE_DEVICES")
    if entries is not None:
        gpus = [gpus[int(entry)] for entry in entries if entry.isdigit() and int(entry) < len(gpus)]
    devices = {str(index): _describe(root, gpu, str(index), machine) for index, gpu in enumerate(gpus)}
    variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    chosen = select_visible(devices, variable)
    chosen = [device for device in chosen if device.memory_total >= SMALLEST_USEFUL_MEMORY]
    if not chosen:
        return machine
    if not os.access(root / "dev/kfd", os.R_OK | os.W_OK):
        fix = "Join the render group. A container needs `--device /dev/kfd --device /dev/dri`."
        problem = Problem("permission-denied", "An AMD GPU is present, but /dev/kfd cannot be opened.", fix)
        return replace(machine, unusable=(problem,))
    rocm = parse_version(read(root / "opt/rocm/.info/version"))[:2]
    return replace(machine, accelerators=tuple(chosen), rocm=rocm)


def _describe(root: Path, gpu: dict[str, int], selector: str, machine: Machine) -> Device:
    target = gpu["gfx_target_version"]
    gfx = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
    card = root / f"sys/class/drm/renderD{gpu.get('drm_render_minor')}/device"
    total, used = (int(read(card / f"mem_info_vram_{part}") or 0) for part in ("total", "used"))
    device = Device("rocm", _name(root, card, gpu, gfx), total, total - used, selector, gfx=gfx)
    # An integrated GPU borrows the host's memory (GTT), unless the firmware has set more than that aside.
    borrowed = int(read(card / "mem_info_gtt_total") or 0)
    if device.is_integrated_chip and borrowed > total and gpu.get("simd_count", 0) >= FEWEST_USEFUL_SIMDS:
        free = min(borrowed - int(read(card / "mem_info_gtt_used") or 0), machine.memory_free)
        return replace(device, memory_total=borrowed, memory_free=free, integrated=True)
    return device


def _name(root: Path, card: Path, gpu: dict[str, int], gfx: str) -> str:
    """The card's name. Mesa's list is tried last: it is often outdated, and calls many chips "Graphics"."""
    if product := read(card / "product_name"):
        return product
    chip, revision = (int(read(card / name) or "0", 16) for name in ("device", "revision"))
    if model := CARDS.get((chip, revision)) or INTEGRATED.get((gfx, gpu.get("simd_count", 0))):
        return f"AMD Radeon {model}"
    listed = re.search(rf"^{chip:04X},\s+{revision:02X},\s+(.+)$", read(root / MESA_NAMES), re.M)
    return listed[1] if listed else f"AMD {gfx}"
