"""What a llama-server can do, found by asking it: flags come and go between builds."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.backend import MIB, UNOPTIMISED, Device, DeviceKind, Environment, Machine, command_output

QUANTIZER = "llama-quantize"
DRIVER_STUB = "no-driver/libcuda.so.1"  # in our CUDA installs
TIMEOUT = 10
DEVICE_KINDS: dict[str, DeviceKind] = {"CUDA": "cuda", "ROCm": "rocm", "Metal": "mps", "MTL": "mps"}
DEVICE_KINDS |= {"SYCL": "vulkan", "Vulkan": "vulkan"}
LISTED_DEVICE = re.compile(rf"^\s*(({'|'.join(DEVICE_KINDS)})\d*): (.*) \((\d+) MiB", re.M)
VENDORS = {"cuda": "NVIDIA", "rocm": "AMD|Radeon"}
# The newest of these that the CPU has, as the server names it in its report on the system.
VECTOR_FLAGS = {"avx2": "AVX2 = 1", "asimd": "NEON = 1"}
PACKAGES = {"llama.cpp": ""}  # the name in release 0.1.0, by which other backends may look for it


@dataclass(frozen=True)
class ListedDevice:
    id: str  # for --device
    kind: DeviceKind
    name: str
    memory: int


@dataclass(frozen=True)
class LlamaServer(Environment):
    flags: frozenset[str] = frozenset()  # the ones that its --help lists
    has_quantizer: bool = True
    devices: tuple[ListedDevice, ...] = ()
    is_ready: bool = False  # conda-forge's build
    is_outdated: bool = False  # our own build, from before today's patch

    def runs_on(self, device: Device) -> bool:
        is_portable = self.accelerator == "vulkan" and device.kind in ("cuda", "rocm")
        return is_portable or device.kind in ("cpu", self.accelerator)

    def listed_for(self, device: Device) -> list[ListedDevice]:
        """Vulkan lists every vendor's devices; the others only their own."""
        listed = [found for found in self.devices if found.kind == self.accelerator]
        if self.accelerator != "vulkan":
            return listed
        vendor = VENDORS.get(device.kind) or re.escape(device.name.partition(" ")[0])
        return [found for found in listed if re.search(vendor, found.name, re.I)]


def find_on_path(machine: Machine) -> Iterator[LlamaServer]:
    for name in ("llama-server", "llama"):
        if (path := shutil.which(name)) and (server := examine(Path(path), machine)):
            yield server
            return


def examine(executable: Path, machine: Machine) -> LlamaServer | None:
    if not (flags := list_flags(executable)):
        return None
    devices = list_devices(executable) if machine.accelerators else ()
    is_slow = _lacks_vector_instructions(program(executable), machine)
    return LlamaServer(
        executable,
        PACKAGES,
        devices[0].kind if devices else "cpu",
        features=frozenset({UNOPTIMISED} if is_slow else ()),
        flags=flags,
        has_quantizer=os.path.exists(quantizer(executable)[0]),
        devices=devices,
    )


def list_flags(executable: Path, timeout: float = TIMEOUT) -> frozenset[str]:
    """Nothing if it does not run, or is some other program called llama."""
    text = command_output(*without_driver(executable), *program(executable), "--help", timeout=timeout)
    flags = frozenset(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text))
    return flags if "--ctx-size" in flags else frozenset()


def list_devices(executable: Path) -> tuple[ListedDevice, ...]:
    text = command_output(*program(executable), "--list-devices", timeout=TIMEOUT)
    found = LISTED_DEVICE.findall(text)
    return tuple(ListedDevice(id, DEVICE_KINDS[api], name, int(size) * MIB) for id, api, name, size in found)


def device_ids(server: Environment, devices: tuple[Device, ...], machine: Machine) -> tuple[str, ...]:
    """For --device. Without it, a build with several back ends uses every card that any of them sees."""
    if not isinstance(server, LlamaServer):  # It is still to be installed.
        return _numbered("CUDA", devices) if devices[0].kind == "cuda" else ()
    if server.accelerator == "vulkan":
        return _vulkan_ids(server, devices, machine)
    prefix = {"cuda": "CUDA", "rocm": "ROCm"}.get(server.accelerator)
    return _numbered(prefix, devices) if prefix else ()


def _numbered(prefix: str, devices: tuple[Device, ...]) -> tuple[str, ...]:
    """CUDA and HIP see only the planned devices, and count them from 0."""
    return tuple(f"{prefix}{number}" for number in range(len(devices)))


def _vulkan_ids(server: LlamaServer, devices: tuple[Device, ...], machine: Machine) -> tuple[str, ...]:
    """Vulkan numbers every vendor's devices in its own order, so they are told apart by their memory."""
    ids = []
    for device in filter(server.listed_for, devices):
        listed = server.listed_for(device)
        nearest = min(listed, key=lambda found: abs(found.memory - device.memory_total))
        alike = [found.id for found in listed if found.name == nearest.name]
        # A card's number among its like. Those that a variable hides still count.
        before = machine.accelerators[: machine.accelerators.index(device)]
        number = int(device.selector) if device.selector.isdigit() else len(before)
        ids.append(alike[(number - sum(card.name != device.name for card in before)) % len(alike)])
    return tuple(dict.fromkeys(ids))


def program(path: Path) -> tuple[str, ...]:
    return (str(path), "serve") if path.name == "llama" else (str(path),)


def without_driver(path: Path) -> tuple[str, ...]:
    """Lets a CUDA build start where there is no GPU: in an image's build, or an init container."""
    stub = path.parent.parent / DRIVER_STUB
    return ("env", f"LD_LIBRARY_PATH={stub.parent}") if stub.exists() else ()


def quantizer(path: Path) -> tuple[str, ...]:
    return (str(path), "quantize") if path.name == "llama" else (str(path.resolve().with_name(QUANTIZER)),)


def supported(server: Environment, *groups: tuple[str, ...]) -> tuple[str, ...]:
    """The groups whose first flag this build has. One that is still to be built has them all."""
    return tuple(word for group in groups if group and has_flag(server, group[0]) for word in group)


def has_flag(server: Environment | None, flag: str) -> bool:
    return not isinstance(server, LlamaServer) or flag in server.flags


def _lacks_vector_instructions(command: tuple[str, ...], machine: Machine) -> bool:
    """The server reports what it was built for just before it fails to load a model."""
    expected = next((text for flag, text in VECTOR_FLAGS.items() if flag in machine.cpu_flags), None)
    with suppress(OSError, subprocess.TimeoutExpired):
        command += ("--model", os.devnull, "--host", "127.0.0.1", "--port", "0", "--verbose")
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
        report = re.search(r"system_info:.*", (result.stdout + result.stderr).decode(errors="replace"))
        return bool(expected and report and expected not in report[0])
    return False
