"""The CPU and memory that this process may really use, cgroup limits included."""

import math
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from launcher.hardware.machine import Device
from launcher.process.probe import command_output, read

USEFUL_FLAGS = frozenset(
    {"avx", "avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16"}
    | {"amx_bf16", "amx_int8", "asimd", "asimddp", "asimdhp", "bf16", "i8mm", "sve"}
)


def cpu_name_and_flags(root: Path) -> tuple[str, frozenset[str]]:
    if sys.platform == "darwin":
        name = command_output("sysctl", "-n", "machdep.cpu.brand_string").strip()
        has_bfloat16 = command_output("sysctl", "-n", "hw.optional.arm.FEAT_BF16").strip() == "1"
        return name or "CPU", frozenset({"bf16"} if has_bfloat16 else ())
    info = read(root / "proc/cpuinfo")
    model = re.search(r"^model name\s*:\s*(.+)$", info, re.M)
    flags = re.search(r"^(?:flags|Features)\s*:(.*)$", info, re.M)
    return model[1] if model else platform.machine(), USEFUL_FLAGS & set(flags[1].split() if flags else ())


def usable_cores(root: Path) -> int:
    """The physical cores that we may use, efficiency cores included."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        version_1 = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
        quota, period = read(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            # Rounded down: threads that spin while they wait for a throttled one waste the quota.
            limits.append(math.floor(int(quota) / int(period)))
    return max(1, min(limits))


def performance_cores(root: Path) -> int:
    """The usable cores without efficiency cores: every step of a model waits for its slowest thread."""
    usable = usable_cores(root)
    if sys.platform == "darwin":
        fast = command_output("sysctl", "-n", "hw.perflevel0.physicalcpu").strip()
        return min(usable, int(fast)) if fast.isdigit() else usable
    cpus = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    capacities = {cpu: int(read(folder / "cpu_capacity") or 0) for cpu, folder in cpus.items()}
    slow = {cpu for cpu, capacity in capacities.items() if 2 * capacity < max(capacities.values())}  # Arm
    slow |= _cpu_list(read(root / "sys/devices/cpu_atom/cpus"))  # Intel
    cores = {read(cpus[cpu] / "topology/thread_siblings_list") or cpu for cpu in cpus.keys() - slow}
    return min(usable, len(cores)) or usable


def memory(root: Path) -> tuple[int, int]:
    """Total and free bytes."""
    system = psutil.virtual_memory()
    total = system.total
    free = system.available
    if sys.platform == "darwin":
        free = _free_on_a_mac(total) or free
    for group in _cgroups(root, "memory"):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = int(read(group / "memory.current") or read(group / "memory.usage_in_bytes") or 0)
            total = min(total, int(limit))
            free = min(free, int(limit) - used + _page_cache(group))
    return total, max(0, min(free, total))


def shared_memory(root: Path) -> int | None:
    try:
        return psutil.disk_usage(str(root / "dev/shm")).free
    except OSError:
        return None


def visible(variable: str) -> list[str] | None:
    """The entries of a *_VISIBLE_DEVICES variable; None when it is not set."""
    value = os.environ.get(variable)
    return None if value is None else [entry.strip() for entry in value.split(",") if entry.strip()]


def select_visible(devices: Mapping[str, Device], variable: str) -> list[Device]:
    """The devices that the variable lists, in its order; all of them if it is not set."""
    entries = visible(variable)
    if entries is None:
        return list(devices.values())
    return [devices[entry] for entry in entries if entry in devices]


def read_numbers(path: Path) -> dict[str, int]:
    """Parse a kernel file that has a name and a number on each line."""
    return {name: int(number) for name, number in re.findall(r"^(\w+) (\d+)$", read(path), re.M)}


def _free_on_a_mac(total: int) -> int | None:
    """Free memory as all but wired and compressed pages. psutil's figure is too low on macOS."""
    statistics = command_output("vm_stat")
    page_size = re.search(r"page size of (\d+) bytes", statistics)
    held = re.findall(r"^Pages (?:wired down|occupied by compressor): +(\d+)", statistics, re.M)
    return total - int(page_size[1]) * sum(map(int, held)) if page_size and held else None


def _cpu_list(text: str) -> set[int]:
    """Parse a list of CPUs such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _page_cache(group: Path) -> int:
    """The bytes of a cgroup's page cache. They count as used, but the kernel frees them on demand."""
    stat = read_numbers(group / "memory.stat")
    return sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, in version 1 or 2: a limit on any of them binds."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))
