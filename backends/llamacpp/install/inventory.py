"""Stoker's own installs of llama.cpp, ready or built: where they are, and which one a job gets."""

import platform
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from launcher.backend import (
    Device,
    DeviceKind,
    Job,
    Machine,
    Settings,
    StokerError,
    Workspace,
    digest,
    dotted,
    finished_installs,
    install_once,
)

from . import binary
from .binary import LlamaServer, PlannedServer
from .source_tree import COMMIT, REVISION

EXECUTABLE = "bin/llama-server"
OLDEST_READY_RELEASE = 7880
FIRST_RUN_SECONDS = 120  # Metal compiles its shaders then
API_NAMES = {"cpu": "this CPU", "cuda": "CUDA", "vulkan": "Vulkan", "mps": "Metal"}
WITHOUT_VULKAN = re.compile(r"gfx9(08|0a|[45].)")  # AMD's Instinct cards, which Mesa turns away
DRIVER_FIXES = {"vulkan": "Install the card's Vulkan driver: `sudo apt install mesa-vulkan-drivers`."}


@dataclass(frozen=True)
class Build(ABC):
    """What the two kinds of build share as `Needs`."""

    machine: Machine
    api: DeviceKind
    is_ready: ClassVar[bool]

    @abstractmethod
    def folder_name(self) -> str: ...

    @property
    def planned_release(self) -> int | None:
        """The oldest of conda-forge's releases that it may install. None if it is our own source."""
        return None

    @classmethod
    def pick(cls, job: Job) -> LlamaServer | None:
        """The best installed server: on a GPU the user's own; on the CPU ours, which is tuned for it."""
        on_cpu = job.device.kind == "cpu"
        accepts_slow = not on_cpu or job.model.weights.format == "gguf" or job.settings.backend is not None
        usable = [
            found
            for found in job.environments
            if isinstance(found, LlamaServer)
            and found.runs_on(job.device)
            and (on_cpu or found.folder is not None or found.listed_for(job.device))
            and (cls.is_ready or not found.is_ready)
            and not (job.settings.from_source and found.folder and REVISION not in found.folder.name)
            and (accepts_slow or not found.is_unoptimised)
        ]
        return min(usable, key=lambda found: (found.is_ready, (found.folder is None) == on_cpu), default=None)

    def server(self, job: Job) -> LlamaServer:
        """The installed server; or else what is known of the one that this build will install."""
        return self.pick(job) or PlannedServer(Path(), accelerator=self.api, release=self.planned_release)

    def future_executable(self, home: Path) -> Path:
        return home / "engines" / self.folder_name() / EXECUTABLE

    def _install(self, workspace: Workspace, fill: Callable[[Path], None]) -> LlamaServer:
        """Install a server, and check that it runs. `fill` puts the programs into a folder."""
        is_same_system = (self.machine.os == "macos") == (sys.platform == "darwin")
        if self.api != "cpu" and not (is_same_system and self.machine.arch == platform.machine()):
            target = f"{self.machine.name}, which is {self.machine.os} on {self.machine.arch}"
            message = f"llamacpp cannot be installed here for {target}."
            raise StokerError("install-failed", message, "Run this on a machine of that kind.")
        folder = self.future_executable(workspace.settings.home).parents[1]

        def record() -> dict[str, Any]:
            fill(folder)
            if stub := next(folder.glob("**/lib/stubs/libcuda.so"), None):
                (folder / binary.DRIVER_STUB).parent.mkdir()
                (folder / binary.DRIVER_STUB).symlink_to(stub)
            flags = binary.list_flags(folder / EXECUTABLE, FIRST_RUN_SECONDS)
            if not flags:
                fix = "Put a llama-server of your own on PATH."
                raise StokerError("install-failed", "The new llama-server does not run.", fix)
            # "features" is format 1's name for the flags.
            return {"executable": EXECUTABLE, "accelerator": self.api, "features": sorted(flags)}

        server = _from_record(folder, install_once(folder, workspace, record))
        if self.api != "cpu":
            require_device(server, self.machine.accelerators[0], self.machine)
        return server


def api_for(device: Device) -> DeviceKind:
    """The GPU API to install for. AMD cards get Vulkan, which needs no ROCm and runs on every Radeon."""
    return "vulkan" if device.kind == "rocm" else device.kind


def find_installs(machine: Machine, settings: Settings) -> list[LlamaServer]:
    for_cards = [portable_key(machine)] if machine.accelerators else []
    keys = [native_key(machine), *for_cards, any_cpu_key()]
    found = [install for key in keys for install in finished_installs(settings, f"llamacpp-*-{key}")]
    found.sort(key=lambda install: REVISION not in install[0].name)  # Builds with today's patches are first.
    return [_from_record(folder, record) for folder, record in found]


def require_device(server: LlamaServer | None, device: Device, machine: Machine) -> None:
    """Refuse a device that the server has no driver for. The install is kept, since a build takes long."""
    api = api_for(device)
    if WITHOUT_VULKAN.fullmatch(device.gfx) and not (server and server.listed_for(device)):
        message = f"llamacpp needs a HIP build on PATH for the {device.name}, which has no Vulkan driver."
        fix = "Build llama-server with -DGGML_HIP=ON and put it on PATH, or choose another --backend."
        raise StokerError("device-unsupported", message, fix)
    if server is None and api == "vulkan" and not machine.vulkan_driver:
        message = f"llamacpp needs a Vulkan driver for the {device.name}, such as mesa-vulkan-drivers."
        raise StokerError("device-not-visible", message, DRIVER_FIXES[api])
    if server and not server.listed_for(device) and not machine.is_profile:
        problem = f"{server.executable} lists no {device.name}"
        message = f"llamacpp is installed for {API_NAMES[api]}, but {problem}."
        raise StokerError("device-not-visible", message, DRIVER_FIXES.get(api))


def _from_record(folder: Path, record: dict[str, Any]) -> LlamaServer:
    executable = folder / record["executable"]
    api = record["accelerator"]
    return LlamaServer(
        executable,
        accelerator=api,
        folder=folder,
        flags=frozenset(record["features"]),
        devices=binary.list_devices(executable) if api != "cpu" else (),
        release=_installed_release(folder) if "-ready-" in folder.name else None,
    )


def _installed_release(folder: Path) -> int:
    """The release of conda-forge's package, from the name of its record."""
    records = " ".join(path.name for path in folder.glob("conda-meta/llama.cpp-*.json"))
    found = re.search(r"llama\.cpp-(\d+)-", records)
    return int(found[1]) if found else OLDEST_READY_RELEASE


def native_key(machine: Machine) -> str:
    """The key of a build for this very CPU. It would crash on an older one that shares STOKER_HOME."""
    return digest((COMMIT, machine.arch, machine.cpu, *sorted(machine.cpu_flags), *_capabilities(machine)))


def portable_key(machine: Machine) -> str:
    """The key of a build for any machine with these cards, such as the one in an image."""
    return digest(COMMIT, machine.arch, _capabilities(machine))


def any_cpu_key() -> str:
    """The key of a build for any CPU of this machine's architecture, whatever a profile says."""
    return digest(COMMIT, sys.platform, platform.machine())


def _capabilities(machine: Machine) -> list[str]:
    return sorted({dotted(card.capability) for card in machine.accelerators} - {""})
