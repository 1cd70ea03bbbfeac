"""NVIDIA cards through NVML."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from launcher.hardware.host import visible
from launcher.hardware.machine import Device, Machine, Problem
from launcher.process.probe import in_container, read

PCI_VENDOR = "0x10de"


def detect(machine: Machine, root: Path) -> Machine:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return replace(machine, unusable=tuple(_driver_problems(machine, root, error)))
    try:
        return _read_cards(machine)
    finally:
        pynvml.nvmlShutdown()


def _has_pci_card(root: Path) -> bool:
    display_or_accelerator = ("0x03", "0x12")
    return any(
        read(device / "vendor") == PCI_VENDOR and read(device / "class").startswith(display_or_accelerator)
        for device in root.glob("sys/bus/pci/devices/*")
    )


def _driver_problems(machine: Machine, root: Path, error: Any) -> Iterator[Problem]:
    has_card = _has_pci_card(root) or (root / "dev/nvidiactl").exists()
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        message = "The NVIDIA driver was updated, and the kernel still runs the old one."
        yield Problem("device-not-visible", message, "Reboot.")
    elif has_card or (machine.wsl and error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND):
        if in_container(root):
            fix = "Give the container a GPU: `--gpus all`, or nvidia.com/gpu and the nvidia runtime class."
        else:
            fix = machine.driver_update
        yield Problem("device-not-visible", f"An NVIDIA GPU is present, but NVML says: {error}.", fix)


def _read_cards(machine: Machine) -> Machine:
    cards: dict[int, list[Device]] = {}
    problems = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            cards[index] = _devices_of(pynvml.nvmlDeviceGetHandleByIndex(index), machine)
            trouble = "" if cards[index] else "MIG is on, and it has no instance"
        except pynvml.NVMLError as error:
            trouble = str(error)
        if trouble:
            fix = "Check it with `nvidia-smi`; a card that has fallen off the bus needs a reboot."
            problems.append(Problem("device-not-visible", f"GPU {index} cannot be used: {trouble}.", fix))

    entries = visible("CUDA_VISIBLE_DEVICES")
    devices = _select(cards, entries)
    if not problems:
        devices = _numbered(devices, cards)
    is_hidden_on_purpose = entries in ([], ["-1"])
    if is_hidden_on_purpose:
        problems = []
    elif any(cards.values()) and not devices:
        message = f"CUDA_VISIBLE_DEVICES={','.join(entries or ())} names none of the {len(cards)} GPUs."
        problems.append(Problem("device-not-visible", message, "Correct the variable, or unset it."))
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return replace(
        machine,
        accelerators=tuple(devices),
        driver=pynvml.nvmlSystemGetDriverVersion(),
        driver_cuda=(cuda // 1000, cuda % 1000 // 10),
        unusable=tuple(problems),
    )


def _devices_of(card: Any, machine: Machine) -> list[Device]:
    capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(card))
    instances = _mig_instances(card)

    def describe(handle: Any) -> Device:
        total, free = _memory(handle, machine)
        name = pynvml.nvmlDeviceGetName(handle)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        device = Device("cuda", name, total, free, uuid, capability, partition=instances is not None)
        return replace(device, integrated=device.is_integrated_chip)

    return [describe(handle) for handle in ([card] if instances is None else instances)]


def _memory(handle: Any, machine: Machine) -> tuple[int, int]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        return machine.memory_total, machine.memory_free  # An integrated GPU shares the host's memory.
    return memory.total, memory.free


def _mig_instances(card: Any) -> list[Any] | None:
    """The handles of a card's MIG instances; None if MIG is off."""
    try:
        if pynvml.nvmlDeviceGetMigMode(card)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
    except pynvml.NVMLError:
        return None
    instances = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError):  # An empty slot.
            instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
    return instances


def _numbered(devices: list[Device], cards: dict[int, list[Device]]) -> list[Device]:
    """Select devices by index, since some engines cannot read a UUID. With MIG only UUIDs work."""
    if any(device.partition for parts in cards.values() for device in parts):
        return devices
    numbers = {card: str(index) for index, (card,) in cards.items()}
    return [replace(device, selector=numbers[device]) for device in devices]


def _select(cards: dict[int, list[Device]], entries: list[str] | None) -> list[Device]:
    """Apply CUDA_VISIBLE_DEVICES: entries are indices or UUID prefixes, and a bad one ends the list."""
    everything = [device for devices in cards.values() for device in devices]
    if entries is None:
        return everything
    chosen: list[Device] = []
    for entry in entries:
        if entry.isdigit():
            found = cards.get(int(entry), [])[:1]
        else:
            found = [device for device in everything if device.selector.startswith(entry)]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return chosen
