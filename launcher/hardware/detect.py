"""Describes this machine. The probes run in parallel, each with a deadline."""

import os
import platform
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import TimeoutError as NoAnswer
from concurrent.futures import wait
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from launcher.files import free_space, nearest_existing
from launcher.hardware import amd, ascend, host, intel, nvidia
from launcher.hardware.machine import Device, Machine, Problem
from launcher.hardware.toolkit import toolkit_version
from launcher.process import probe
from launcher.units import GIB, MIB


def detect(home: Path, hub_cache: Path, root: Path = Path("/")) -> Machine:
    """Describe this machine, whose /proc, /sys and /dev are under `root`."""
    deadline = time.monotonic() + probe.TIMEOUT
    # By field of Machine. One whose probe does not answer keeps its default.
    slow_probes: dict[str, Callable[[], Any]] = {
        "cuda_toolkit": toolkit_version,
        "container_runtime": _container_runtime,
        "disk_free": partial(free_space, home),
        "download_disk_free": partial(_free_on_other_disk, home, hub_cache),
    }
    futures = {field: probe.in_background(find) for field, find in slow_probes.items()}
    machine = detect_accelerators(_detect_host(root), root)
    wait(futures.values(), deadline - time.monotonic())
    return replace(machine, **{field: future.result() for field, future in futures.items() if future.done()})


def detect_accelerators(machine: Machine, root: Path = Path("/")) -> Machine:
    """Add the devices of one vendor, preferring discrete cards, and the problems of all vendors."""
    machine = replace(machine, accelerators=(), unusable=())
    vendors = {"NVIDIA": nvidia.detect, "Ascend": ascend.detect, "AMD": amd.detect}
    vendors |= {"Intel": intel.detect, "Apple": _apple}
    futures = {name: probe.in_background(partial(find, machine, root)) for name, find in vendors.items()}
    wait(futures.values(), probe.TIMEOUT)
    findings = []
    for vendor, future in futures.items():
        try:
            findings.append(future.result(0))
        except Exception as error:  # Whatever a driver does, the CPU is still there.
            message = f"The {vendor} driver said {error}."
            if isinstance(error, NoAnswer):
                message = f"The {vendor} driver did not answer in {probe.TIMEOUT:g} s."
            problem = Problem("device-not-visible", message, "Check `dmesg`, or reboot.")
            findings.append(replace(machine, unusable=(problem,)))

    def merit(found: Machine) -> tuple[bool, ...]:
        has_card = any(not device.integrated for device in found.accelerators)
        return has_card, bool(found.accelerators), found != machine

    best = max(findings, key=merit)
    return replace(best, unusable=tuple(problem for found in findings for problem in found.unusable))


def _detect_host(root: Path) -> Machine:
    total, free = host.memory(root)
    cpu, flags = host.cpu_name_and_flags(root)
    cores = host.performance_cores(root)
    return Machine(
        memory_total=total,
        memory_free=free,
        os="macos" if sys.platform == "darwin" else "linux",
        arch=platform.machine(),
        wsl="microsoft" in probe.read(root / "proc/sys/kernel/osrelease").lower(),
        cpu=cpu,
        cores=cores,
        efficiency_cores=host.usable_cores(root) - cores,
        cpu_flags=flags,
        shm=host.shared_memory(root),
        compiler=any(map(shutil.which, (*os.environ.get("CXX", "").split()[:1], "c++", "g++", "clang++"))),
        python_headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
        vulkan_driver=_has_vulkan_driver(root),
        is_pod=probe.in_pod(),
    )


def _has_vulkan_driver(root: Path) -> bool:
    folders = ("usr/share", "usr/local/share", "etc", "run/opengl-driver/share")
    names = (path.name for folder in folders for path in root.glob(f"{folder}/vulkan/icd.d/*.json"))
    is_named = any(variable in os.environ for variable in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"))
    return is_named or any(name.startswith(("radeon", "amd", "intel")) for name in names)


def _apple(machine: Machine, root: Path) -> Machine:
    if (machine.os, machine.arch) != ("macos", "arm64"):
        return machine
    limit = _metal_limit(machine.memory_total)
    device = Device("mps", machine.cpu, limit, min(limit, machine.memory_free), integrated=True)
    return replace(machine, accelerators=(device,))


def _metal_limit(memory: int) -> int:
    """The bytes of unified memory that the GPU may use: the user's setting, or macOS's default."""
    chosen = probe.command_output("sysctl", "-n", "iogpu.wired_limit_mb").strip()
    if chosen.isdigit() and int(chosen) > 0:
        return min(memory, int(chosen) * MIB)
    return memory * 3 // 4 if memory > 32 * GIB else memory * 2 // 3


def _container_runtime() -> Literal["docker", "podman"] | None:
    docker = shutil.which("docker")
    if docker and _has_daemon(docker):
        return "docker"
    return "podman" if shutil.which("podman") else None


@cache
def _has_daemon(docker: str) -> bool:
    """The client is often installed without a daemon that it may talk to. It is slow, so it is asked once."""
    return bool(probe.command_output(docker, "version", "--format", "{{.Server.Version}}").strip())


def _free_on_other_disk(home: Path, hub_cache: Path) -> int | None:
    same_disk = nearest_existing(home).stat().st_dev == nearest_existing(hub_cache).stat().st_dev
    return None if same_disk else free_space(hub_cache)
