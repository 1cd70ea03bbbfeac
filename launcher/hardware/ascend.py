"""Ascend NPUs through `npu-smi`, and the versions of the software in the Ascend folder."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Chip:
    card: int
    index: int
    name: str
    health: str
    memory_used: int
    memory_total: int
    logical_id: int | None


def detect(machine: Machine, root: Path) -> Machine:
    npu_smi = shutil.which("npu-smi")
    if not npu_smi and not (root / "dev/davinci_manager").exists():
        return machine
    machine = replace(machine, **{key: installed_version(root, key) for key in VERSION_FILES})  # type: ignore[arg-type]
    try:
        chips = list(parse_info(run(npu_smi or "npu-smi", "info")))
    except ProbeFailed as error:
        fix = "Check the Ascend driver. A container needs it mounted, with npu-smi and the davinci devices."
        problem = Problem("device-not-visible", f"An Ascend driver is present, but {error}.", fix)
        return replace(machine, unusable=(problem,))

    logical_ids = parse_mapping(command_output(npu_smi or "npu-smi", "info", "-m"))
    devices = {}
    problems = []
    for position, chip in enumerate(chips):
        listed = position if chip.logical_id is None else chip.logical_id
        selector = str(logical_ids.get((chip.card, chip.index), listed))
        if chip.health in USABLE_HEALTH:
            free = chip.memory_total - chip.memory_used
            devices[selector] = Device("npu", f"Ascend {chip.name}", chip.memory_total, free, selector)
        else:
            fix = f"See `npu-smi info -t health -i {chip.card}`."
            problems.append(Problem("device-not-visible", f"NPU {selector} reports {chip.health}.", fix))
    chosen = select_visible(devices, "ASCEND_RT_VISIBLE_DEVICES")
    return replace(machine, accelerators=tuple(chosen), unusable=tuple(problems))


def parse_info(text: str) -> Iterator[Chip]:
    """`npu-smi info` gives each chip two rows; the last "used / total" pair is its device memory."""
    table = text.split("Process id")[0]
    rows = [[cell.strip() for cell in line.strip().strip("|").split("|")] for line in table.splitlines()]
    rows = [row for row in rows if len(row) == 3 and row[0][:1].isdigit()]
    lists_logical_ids = re.search(r"Chip\s+Device", table) is not None
    for (identity, health, _), (numbers, _, usage) in zip(rows[::2], rows[1::2], strict=False):
        card, name = identity.split(maxsplit=1)
        index, *others = map(int, re.findall(r"\d+", numbers))
        used, total = (re.findall(r"(\d+)\s*/\s*(\d+)", usage) or [(0, 0)])[-1]
        logical_id = others[0] if lists_logical_ids and others else None
        chip = name.removeprefix("Ascend")
        yield Chip(int(card), index, chip, health, int(used) * MIB, int(total) * MIB, logical_id)


def parse_mapping(text: str) -> dict[tuple[int, int], int]:
    """(card, chip) to logical id, from `npu-smi info -m`. Controller rows have no id."""
    rows = re.findall(r"^\s*(\d+)\s+(\d+)\s+(\d+)\s", text, re.M)
    return {(int(card), int(chip)): int(logical) for card, chip, logical in rows}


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
