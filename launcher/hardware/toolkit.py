"""The CUDA toolkit, and the settings for compiling kernels with it."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from launcher.hardware.machine import Device, Machine
from launcher.process.probe import command_output
from launcher.units import GIB, Version, dotted, parse_version

MEMORY_PER_JOB = 4 * GIB  # nvcc's, on a heavy file with one thread


def find_nvcc() -> Path:
    """The compiler that torch would use, looked for in torch's order."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return Path(home, "bin/nvcc") if home else Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")


def toolkit_version() -> Version:
    release = re.search(r"release ([\d.]+)", command_output(find_nvcc(), "--version"))
    return parse_version(release[1])[:2] if release else ()


def build_variables(machine: Machine, devices: Iterable[Device]) -> dict[str, str]:
    """Variables for torch's kernel builds. They limit the jobs by memory, which ninja itself ignores.

    The list of cards replaces an inherited one. Images set that for the cards of their makers, and in forms
    that DeepSpeed cannot read, such as 9.0a.
    """
    jobs = max(1, min(machine.cores, machine.memory_free // MEMORY_PER_JOB))
    variables = {
        "MAX_JOBS": os.environ.get("MAX_JOBS", str(jobs)),
        "DS_NVCC_THREADS": os.environ.get("DS_NVCC_THREADS", "1"),
        "TORCH_CUDA_ARCH_LIST": ";".join(sorted({dotted(device.capability) for device in devices} - {""})),
    }
    return {name: value for name, value in variables.items() if value}
