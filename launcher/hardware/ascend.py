"""Ascend NPUs through `npu-smi`, and the versions of the software in the Ascend folder."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher.hardware.host import select_visible
from launcher.hardware.machine import Device, Machine, Problem
from launcher.process.probe import ProbeFailed, command_output, read, run
from launcher.units import MIB

USABLE_HEALTH = ("OK", "Warning")
# By profile key: the files that may hold the version.
VERSION_FILES = {
    "driver": ["driver/version.info"],
    "cann": [
        "ascend-toolkit/latest/*-linux/ascend_toolkit_install.info",
        "cann/version.info",
        "cann/share/info/runtime/version.info",
        "ascend-toolkit/latest/runtime/version.info",
    ],
    "mindie": ["mindie/latest/version.info"],
}

# Sources each script, from the first install that has it, then becomes the command.
SOURCE_THEN_EXEC = (
    'load() { local file=$1; set --; . "$file"; }; IFS=: read -ra scripts <<< "$1"; shift; '
    'for script in "${scripts[@]}"; do for root in "$HOME/Ascend" /usr/local/Ascend /opt ""; do '
    '[ -f "$root/$script" ] && { load "$root/$script"; break; }; done; done; exec "$@"'
)
CANN_SCRIPTS = ("ascend-toolkit/set_env.sh", "cann/set_env.sh")


def detect(machine: Machine, root: Path) -> Machine:
    npu_smi = shutil.which("npu-smi")
    if not npu_smi and not (root / "dev/davinci_manager").exists():
        return machine
    machine = replace(machine, **{key: installed_version(root, key) for key in VERSION_FILES})  # type: ignore[arg-type]
    try:
        info = run(npu_smi or "npu-smi", "info")
    except ProbeFailed as error:
        fix = "Check the Ascend driver. A container needs it mounted, with npu-smi and the davinci devices."
        problem = Problem("device-not-visible", f"An Ascend driver is present, but {error}.", fix)
        return replace(machine, unusable=(problem,))

    devices = {}
    problems = []
    for device, card, health in _chips(info, command_output(npu_smi or "npu-smi", "info", "-m")):
        if health in USABLE_HEALTH:
            devices[device.selector] = device
        else:
            fix = f"See `npu-smi info -t health -i {card}`."
            problems.append(Problem("device-not-visible", f"NPU {device.selector} reports {health}.", fix))
    chosen = select_visible(devices, "ASCEND_RT_VISIBLE_DEVICES")
    return replace(machine, accelerators=tuple(chosen), unusable=tuple(problems))


def _chips(info: str, mapping: str) -> Iterator[tuple[Device, int, str]]:
    """Each chip with its card's number and its health, from `npu-smi info` and `npu-smi info -m`."""
    mapped = re.findall(r"^\s*(\d+)\s+(\d+)\s+(\d+)\s", mapping, re.M)  # Controllers have no logical id.
    logical_ids = {(int(card), int(chip)): int(logical) for card, chip, logical in mapped}
    table = info.split("Process id")[0]
    rows = [[cell.strip() for cell in line.strip().strip("|").split("|")] for line in table.splitlines()]
    rows = [row for row in rows if len(row) == 3 and row[0][:1].isdigit()]
    lists_logical_ids = re.search(r"Chip\s+Device", table) is not None
    pairs = zip(rows[::2], rows[1::2], strict=False)  # Each chip has two rows.
    for position, ((identity, health, _), (numbers, _, usage)) in enumerate(pairs):
        card, name = identity.split(maxsplit=1)
        index, *others = map(int, re.findall(r"\d+", numbers))
        listed = others[0] if lists_logical_ids and others else position
        selector = str(logical_ids.get((int(card), index), listed))
        sizes = re.findall(r"(\d+)\s*/\s*(\d+)", usage) or [(0, 0)]
        used, total = (int(size) * MIB for size in sizes[-1])  # The last pair is the device memory.
        device = Device("npu", f"Ascend {name.removeprefix('Ascend')}", total, total - used, selector)
        yield device, int(card), health


def with_ascend_variables(command: tuple[str, ...], *scripts: str) -> tuple[str, ...]:
    """The command, run after CANN's set-up scripts and these. A relative path is under the Ascend folder."""
    return ("bash", "-c", SOURCE_THEN_EXEC, "bash", ":".join((*CANN_SCRIPTS, *scripts)), *command)


def ascend_folders(root: Path = Path("/")) -> list[Path]:
    """The folders that hold Huawei's software: the user's, then the system's."""
    return [folder for folder in (Path.home() / "Ascend", root / "usr/local/Ascend") if folder.is_dir()]


def installed_version(root: Path, component: str) -> str | None:
    fields = (r"package_version\s*=", rf"(?:ascend-)?{component}\s*:", r"version\s*=")
    for folder in ascend_folders(root):
        for path in (path for pattern in VERSION_FILES[component] for path in folder.glob(pattern)):
            for field in fields:
                if found := re.search(rf"^\s*{field}\s*(\S+)", read(path), re.M | re.I):
                    return found[1]
        latest = folder / component / "latest"
        if latest.is_symlink():
            return latest.resolve().name
    return None
