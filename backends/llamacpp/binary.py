"""What a llama-server can do, found by asking it: flags come and go between builds."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.backend import UNOPTIMISED, DeviceKind, Environment, Machine, command_output

QUANTIZER = "llama-quantize"
TIMEOUT = 10
DEVICE_KINDS: dict[str, DeviceKind] = {"CUDA": "cuda", "ROCm": "rocm", "Metal": "mps", "MTL": "mps"}
# The newest of these that the CPU has, as the server names it in its report on the system.
VECTOR_FLAGS = {"avx2": "AVX2 = 1", "asimd": "NEON = 1"}
PACKAGES = {"llama.cpp": ""}  # the name in release 0.1.0, by which other backends may look for it


@dataclass(frozen=True)
class LlamaServer(Environment):
    flags: frozenset[str] = frozenset()  # the ones that its --help lists
    has_quantizer: bool = True


def find_on_path(machine: Machine) -> Iterator[LlamaServer]:
    for name in ("llama-server", "llama"):
        if (path := shutil.which(name)) and (server := examine(Path(path), machine)):
            yield server
            return


def examine(executable: Path, machine: Machine, timeout: float = TIMEOUT) -> LlamaServer | None:
    command = program(executable)
    flags = frozenset(
        re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", command_output(*command, "--help", timeout=timeout))
    )
    if "--ctx-size" not in flags:
        return None  # Some other program called llama.
    devices = command_output(*command, "--list-devices", timeout=timeout) if machine.accelerators else ""
    kinds = [kind for name, kind in DEVICE_KINDS.items() if re.search(rf"^\s*{name}\d*:", devices, re.M)]
    return LlamaServer(
        executable,
        PACKAGES,
        kinds[0] if kinds else "cpu",
        features=frozenset({UNOPTIMISED} if _lacks_vector_instructions(command, machine) else ()),
        flags=flags,
        has_quantizer=os.path.exists(quantizer(executable)[0]),
    )


def program(path: Path) -> tuple[str, ...]:
    return (str(path), "serve") if path.name == "llama" else (str(path),)


def quantizer(path: Path) -> tuple[str, ...]:
    return (str(path), "quantize") if path.name == "llama" else (str(path.resolve().with_name(QUANTIZER)),)


def supported(server: Environment, *groups: tuple[str, ...]) -> tuple[str, ...]:
    """The groups whose first flag this build has. One that is still to be built has them all."""
    usable = [
        group
        for group in groups
        if group and (not isinstance(server, LlamaServer) or group[0] in server.flags)
    ]
    return tuple(word for group in usable for word in group)


def _lacks_vector_instructions(command: tuple[str, ...], machine: Machine) -> bool:
    """The server reports what it was built for just before it fails to load a model."""
    expected = next((text for flag, text in VECTOR_FLAGS.items() if flag in machine.cpu_flags), None)
    with suppress(OSError, subprocess.TimeoutExpired):
        command += ("--model", os.devnull, "--host", "127.0.0.1", "--port", "0", "--verbose")
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
        report = re.search(r"system_info:.*", (result.stdout + result.stderr).decode(errors="replace"))
        return bool(expected and report and expected not in report[0])
    return False
