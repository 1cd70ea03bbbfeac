"""AMD GPUs, from the kernel's own description of them: no ROCm tool is needed."""

import os
from dataclasses import replace
from pathlib import Path

from launcher.hardware.host import read_numbers, select_visible, visible
from launcher.hardware.machine import Device, Machine, Problem
from launcher.process.probe import read
from launcher.units import GIB, parse_version

SMALLEST_USEFUL_MEMORY = 3 * GIB
FEWEST_USEFUL_SIMDS = 16  # The GPU inside a desktop Ryzen has four, and is slower than the CPU.


def detect(machine: Machine, root: Path) -> Machine:
    nodes = sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*"), key=lambda node: int(node.name))
    properties = [read_numbers(node / "properties") for node in nodes]
    gpus = [gpu for gpu in properties if gpu.get("gfx_target_version")]
    if (entries := visible("ROCR_VISIBLE_DEVICES")) is not None:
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
    device = Device(
        "rocm", read(card / "product_name") or f"AMD {gfx}", total, total - used, selector, gfx=gfx
    )
    # An integrated GPU borrows the host's memory (GTT), unless the firmware has set more than that aside.
    borrowed = int(read(card / "mem_info_gtt_total") or 0)
    if device.is_integrated_chip and borrowed > total and gpu.get("simd_count", 0) >= FEWEST_USEFUL_SIMDS:
        free = min(borrowed - int(read(card / "mem_info_gtt_used") or 0), machine.memory_free)
        return replace(device, memory_total=borrowed, memory_free=free, integrated=True)
    return device
