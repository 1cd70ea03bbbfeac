"""Intel's Arc GPUs, from the PCI bus. They are driven through Vulkan."""

import os
from dataclasses import replace
from pathlib import Path

from launcher.hardware.machine import Device, Machine, Problem
from launcher.process.probe import read
from launcher.units import GIB

PCI_VENDOR = "0x8086"
# By PCI id: the name, and the GiB of memory, which the kernel's files do not give.
CARDS = {
    0x5690: ("Arc A770M", 16), 0x5691: ("Arc A730M", 12), 0x5692: ("Arc A550M", 8), 0x5693: ("Arc A370M", 4),
    0x5694: ("Arc A350M", 4), 0x56A0: ("Arc A770", 16), 0x56A1: ("Arc A750", 8), 0x56A2: ("Arc A580", 8),
    0x56A5: ("Arc A380", 6), 0x56A6: ("Arc A310", 4), 0x56B1: ("Arc Pro A40", 6), 0x56B3: ("Arc Pro A60", 12),
    0x56C0: ("Flex 170", 16), 0xE20B: ("Arc B580", 12), 0xE20C: ("Arc B570", 10), 0xE211: ("Arc Pro B60", 24),
    0xE212: ("Arc Pro B50", 16),
}  # fmt: skip
# The older ones inside a CPU, UHD and Iris, are slower than the CPU itself.
INTEGRATED = {0x7D55: "Arc (Meteor Lake)", 0x7D51: "Arc 140T", 0x64A0: "Arc 140V", 0xB080: "Arc B390"}
USUALLY_FREE = 0.92  # Only root may ask the driver what is free.


def detect(machine: Machine, root: Path) -> Machine:
    devices: list[Device] = []
    problems = []
    for node in sorted(root.glob("sys/class/drm/renderD*")):
        device = _describe(node / "device", machine, str(len(devices)))
        if not device:
            continue
        if os.access(root / "dev/dri" / node.name, os.R_OK | os.W_OK):
            devices.append(device)
        else:
            message = f"An {device.name} is present, but /dev/dri/{node.name} cannot be opened."
            fix = "Join the render group. A container needs `--device /dev/dri`."
            problems.append(Problem("permission-denied", message, fix))
    return replace(machine, accelerators=tuple(devices), unusable=tuple(problems))


def _describe(pci: Path, machine: Machine, selector: str) -> Device | None:
    chip = int(read(pci / "device") or "0", 16) if read(pci / "vendor") == PCI_VENDOR else 0
    if chip in INTEGRATED:
        total = machine.memory_total // 2  # Mesa's limit
        free = min(total, machine.memory_free)
        return Device("vulkan", f"Intel {INTEGRATED[chip]}", total, free, selector, integrated=True)
    if chip not in CARDS:
        return None
    name, gibibytes = CARDS[chip]
    total = min(gibibytes * GIB, _resized_aperture(pci) or gibibytes * GIB)
    return Device("vulkan", f"Intel {name}", total, int(total * USUALLY_FREE), selector)


def _resized_aperture(pci: Path) -> int:
    """The card's memory as its resizable BAR shows it, or 0. An A770 may have 8 or 16 GiB."""
    regions = (line.split() for line in read(pci / "resource").splitlines())
    largest = max((int(end, 16) - int(start, 16) + 1 for start, end, _ in regions), default=0)
    return largest if largest >= 4 * GIB else 0
