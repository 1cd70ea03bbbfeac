"""What a llama-server can do, found by asking it: flags come and go between builds."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher.backend import MIB, Device, DeviceKind, Environment, Machine, command_output

QUANTIZER = "llama-quantize"
DRIVER_STUB = "no-driver/libcuda.so.1"  # in our CUDA installs
TIMEOUT = 10
DEVICE_KINDS: dict[str, DeviceKind] = {"CUDA": "cuda", "ROCm": "rocm", "Metal": "mps", "MTL": "mps"}
DEVICE_KINDS |= {"SYCL": "vulkan", "Vulkan": "vulkan"}
LISTED_DEVICE = re.compile(rf"^\s*(({'|'.join(DEVICE_KINDS)})\d*): (.*) \((\d+) MiB", re.M)
VENDORS = {"cuda": "NVIDIA", "rocm": "AMD|Radeon"}
# The newest of these that the CPU has, as the server names it in its report on the system.
VECTOR_FLAGS = {"avx2": "AVX2 = 1", "asimd": "NEON = 1"}
END_TOKENS_FLAG = "--end-tokens"  # from patch 0008
NOT_IN_READY_BUILDS = ("--kv-unified-per-slot", "--spec-draft-sampling", END_TOKENS_FLAG)
NEW_SPECULATION_RELEASE = 9222  # the first of conda-forge's with flags such as --spec-draft-n-max
_template_answers: dict[object, bool] = {}  # for a model that is loaded again


@dataclass(frozen=True)
class ListedDevice:
    id: str  # for --device
    kind: DeviceKind
    name: str
    memory: int


@dataclass(frozen=True)
class LlamaServer(Environment):
    flags: frozenset[str] = frozenset()  # those that its --help lists
    has_quantizer: bool = True
    devices: tuple[ListedDevice, ...] = ()
    release: int | None = None  # of conda-forge's build
    is_unoptimised: bool = False  # built without this CPU's vector instructions
    # Of a user's own build: whether it knows each `Feature` that it was asked about.
    answers: Mapping[tuple[str, str], bool] = field(default_factory=dict)

    @property
    def is_ready(self) -> bool:
        """Whether it is conda-forge's build."""
        return self.release is not None

    @property
    def is_patched(self) -> bool:
        """Whether it has our patches, whose request fields no --help lists."""
        return self.has_flag(END_TOKENS_FLAG)

    def has_flag(self, flag: str) -> bool:
        return flag in self.flags

    def runs_on(self, device: Device) -> bool:
        is_portable = self.accelerator == "vulkan" and device.kind in ("cuda", "rocm")
        return is_portable or device.kind in ("cpu", self.accelerator)

    def listed_for(self, device: Device) -> list[ListedDevice]:
        """The listed devices of this device's vendor. Only Vulkan lists those of other vendors too."""
        listed = [found for found in self.devices if found.kind == self.accelerator]
        if self.accelerator != "vulkan":
            return listed
        vendor = VENDORS.get(device.kind) or re.escape(device.name.partition(" ")[0])
        return [found for found in listed if re.search(vendor, found.name, re.I)]


class PlannedServer(LlamaServer):
    """A server that is not installed yet, and so cannot be asked."""

    def has_flag(self, flag: str) -> bool:
        if self.release is None:
            return True
        if (
            flag.startswith(("--spec-draft-", "--spec-ngram-simple-"))
            and self.release < NEW_SPECULATION_RELEASE
        ):
            return False
        return flag not in NOT_IN_READY_BUILDS


def find_on_path(machine: Machine) -> Iterator[LlamaServer]:
    for name in ("llama-server", "llama"):
        if (path := shutil.which(name)) and (server := examine(Path(path), machine)):
            yield server
            return


def examine(executable: Path, machine: Machine) -> LlamaServer | None:
    if not (flags := list_flags(executable)):
        return None
    devices = list_devices(executable) if machine.accelerators else ()
    return LlamaServer(
        executable,
        accelerator=devices[0].kind if devices else "cpu",
        is_unoptimised=_lacks_vector_instructions(program(executable), machine),
        flags=flags,
        has_quantizer=os.path.exists(quantizer(executable)[0]),
        devices=devices,
    )


def list_flags(executable: Path, timeout: float = TIMEOUT) -> frozenset[str]:
    """The flags in its --help. Empty if it does not run, or is some other program called llama."""
    text = command_output(*without_driver(executable), *program(executable), "--help", timeout=timeout)
    flags = frozenset(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text))
    return flags if "--ctx-size" in flags else frozenset()


def list_devices(executable: Path) -> tuple[ListedDevice, ...]:
    text = command_output(*program(executable), "--list-devices", timeout=TIMEOUT)
    found = LISTED_DEVICE.findall(text)
    return tuple(ListedDevice(id, DEVICE_KINDS[api], name, int(size) * MIB) for id, api, name, size in found)


def device_ids(server: LlamaServer, devices: tuple[Device, ...], machine: Machine) -> tuple[str, ...]:
    """The value of --device. Without it, a build with several GPU APIs uses every card that they see."""
    if devices[0].kind == "cpu":
        return ("none",)
    if server.accelerator == "vulkan":
        return _vulkan_ids(server, devices, machine)
    # CUDA and HIP see only the planned devices, and count them from 0.
    prefix = {"cuda": "CUDA", "rocm": "ROCm"}.get(server.accelerator)
    return tuple(f"{prefix}{number}" for number in range(len(devices))) if prefix else ()


def _vulkan_ids(server: LlamaServer, devices: tuple[Device, ...], machine: Machine) -> tuple[str, ...]:
    """Vulkan's ids for these devices. It numbers them in its own order, so match them by memory."""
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
    """A command prefix that lets a CUDA build start without a GPU, as in an image's build."""
    stub = path.parent.parent / DRIVER_STUB
    return ("env", f"LD_LIBRARY_PATH={stub.parent}") if stub.exists() else ()


def quantizer(path: Path) -> tuple[str, ...]:
    return (str(path), "quantize") if path.name == "llama" else (str(path.resolve().with_name(QUANTIZER)),)


def _lacks_vector_instructions(command: tuple[str, ...], machine: Machine) -> bool:
    """Read in the server's `system_info` line what it was built for."""
    expected = next((text for flag, text in VECTOR_FLAGS.items() if flag in machine.cpu_flags), None)
    report = re.search(r"system_info:.*", start_without_weights(*command, "--verbose"))
    return bool(expected and report and expected not in report[0])


def reads_template(executable: Path, template: Path) -> bool:
    """Whether the server's own Jinja can run a template. It would not start with one that it cannot."""
    modified = executable.stat().st_mtime_ns if executable.exists() else None
    question = (executable, modified, template.read_bytes())
    if question not in _template_answers:
        output = start_without_weights(*program(executable), "--jinja", "--chat-template-file", str(template))
        _template_answers[question] = "chat template is not supported" not in output
    return _template_answers[question]


def start_without_weights(*command: str, model: str = os.devnull) -> str:
    """Start a server that cannot load its model, and return what it says."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command += ("--model", model, "--host", "127.0.0.1", "--port", "0")
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
        return (result.stdout + result.stderr).decode(errors="replace")
    return ""
