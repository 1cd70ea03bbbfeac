"""Machines as TOML files: the ones that ship with Stoker, and the user's own."""

import json
import os
from dataclasses import replace
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError, model_validator

from launcher.errors import suggest, usage_error
from launcher.files import read_toml, require_format
from launcher.hardware.machine import Device, Machine
from launcher.units import MIB, dotted, parse_version
from launcher.validation import explain_invalid

FORMAT = 1
MOST_DEVICES = 64


def _version(value: Any) -> tuple[int, ...]:
    if not isinstance(value, str | int | float) or not parse_version(str(value)):
        raise ValueError('Write a version, such as "12.1"')
    return (*parse_version(str(value)), 0)[:2]


def _size(value: Any) -> Any:
    if isinstance(value, int | float) or (isinstance(value, str) and value.strip().isdigit()):
        raise ValueError('Write a size with its unit, such as "24 GiB"')
    return value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _kind(value: Any) -> Any:
    return "vulkan" if _lower(value) in ("intel", "xpu", "sycl") else _lower(value)


Version = Annotated[tuple[int, ...], BeforeValidator(_version)]
Size = Annotated[ByteSize, BeforeValidator(_size)]
AnyCase = BeforeValidator(_lower)


class _Memory(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    memory: Size
    memory_free: Size | None = None

    def total_and_free(self, usual_share: float) -> tuple[int, int]:
        free = int(self.memory * usual_share) if self.memory_free is None else self.memory_free
        return int(self.memory), int(min(free, self.memory))


class _Accelerator(_Memory):
    kind: Annotated[Literal["cuda", "rocm", "npu", "mps", "vulkan"], BeforeValidator(_kind)]
    name: str
    count: int = Field(1, ge=1, le=MOST_DEVICES)
    capability: Version = ()
    gfx: str = ""
    partition: bool = False
    integrated: bool | None = None  # None: as the chip suggests
    bandwidth: Size | None = None  # each second

    def device(self, index: int) -> Device:
        total, free = self.total_and_free(0.97)
        device = Device(self.kind, self.name, total, free, str(index), self.capability, self.gfx)
        integrated = device.is_integrated_chip if self.integrated is None else self.integrated
        bandwidth = int(self.bandwidth or 0)
        return replace(device, partition=self.partition, integrated=integrated, bandwidth=bandwidth)

    @model_validator(mode="after")
    def _cuda_needs_capability(self) -> "_Accelerator":
        if self.kind == "cuda" and not self.capability:
            raise ValueError('An NVIDIA card needs its capability, such as "8.6"')
        return self


class _Profile(_Memory):
    os: Annotated[Literal["linux", "macos"], AnyCase] = "linux"
    arch: str = "x86_64"
    wsl: bool = False
    python: Version = Machine.python
    cpu: str = "CPU"
    cores: int = Field(ge=1)
    cpu_flags: frozenset[str] = frozenset({"avx", "avx2", "f16c", "fma"})
    shm: Size | None = None
    disk_free: Size | None = None
    driver: str | None = None
    driver_cuda: Version = ()
    cuda_toolkit: Version = ()
    rocm: Version = ()
    cann: str | None = None
    mindie: str | None = None
    compiler: bool = True
    python_headers: bool = True
    container_runtime: Annotated[Literal["docker", "podman"] | None, AnyCase] = None
    accelerator: list[_Accelerator] = []


# The keys that a profile and a Machine spell alike.
SHARED_KEYS = [key for key in _Profile.model_fields if key not in (*_Memory.model_fields, "accelerator")]


def built_in() -> dict[str, Path]:
    folder = Path(str(files("launcher.profiles")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def means_all(reference: str | None) -> bool:
    """Whether --profile asks for every profile. A file called "all" is written ./all."""
    return (reference or "").lower() == "all"


def load_profile(reference: str) -> Machine:
    """Load the profile NAME or FILE, with an optional :COUNT of accelerators."""
    name, colon, count = reference.rpartition(":")
    if not colon or os.path.isfile(reference):
        return _read(_find(reference))
    machine = _read(_find(name))
    if not count.isdecimal() or not 1 <= int(count) <= MOST_DEVICES:
        raise usage_error(f"{count!r} is not a count from 1 to {MOST_DEVICES}.", f"Write, say, {name}:2.")
    if not machine.accelerators or machine.accelerators[0].integrated:
        raise usage_error(f"The profile {name} has no cards to multiply.", f"Use --profile {name}.")
    cards = tuple(replace(machine.accelerators[0], selector=str(index)) for index in range(int(count)))
    return replace(machine, name=f"{machine.name}:{count}", accelerators=cards)


def _find(name: str) -> Path:
    if means_all(name):
        message = "--profile all is only for `serve plan` on the command line, and takes no count."
        raise usage_error(message, "Name one machine; `serve profiles` lists them.")
    profiles = built_in()
    path = Path(os.path.expanduser(name))
    if name.lower() in profiles and not path.is_file():
        return profiles[name.lower()]
    if path.is_file() or "/" in name or name.lower().endswith(".toml"):
        return path
    raise usage_error(f"There is no profile called {name}.", suggest(name, profiles))


def _read(path: Path) -> Machine:
    table = read_toml(path, "profile")
    require_format(table.pop("format", FORMAT), FORMAT, path)
    if isinstance(table.get("accelerator"), dict):
        table["accelerator"] = [table["accelerator"]]
    try:
        profile = _Profile.model_validate(table)
    except ValidationError as error:
        keys = {*_Profile.model_fields, *_Accelerator.model_fields}
        raise explain_invalid(error, f"the profile {path}", keys) from error
    cards = [card for card in profile.accelerator for _ in range(card.count)]
    if any(card.kind == "cuda" for card in cards) and not profile.driver_cuda:
        fix = 'Add the CUDA version that `nvidia-smi` shows, as in: driver_cuda = "12.8"'
        raise usage_error(f"The key driver_cuda is missing from the profile {path}.", fix)
    devices = tuple(card.device(index) for index, card in enumerate(cards))
    shared = {key: getattr(profile, key) for key in SHARED_KEYS}
    total, free = profile.total_and_free(0.85)
    return Machine(total, free, name=path.stem, is_profile=True, accelerators=devices, **shared)


def to_toml(machine: Machine) -> str:
    def sizes(total: int, free: int) -> dict[str, str]:
        return {"memory": f"{total // MIB} MiB", "memory_free": f"{free // MIB} MiB"}

    def lines(table: dict[str, Any]) -> str:
        plain = {key: dotted(value) if isinstance(value, tuple) else value for key, value in table.items()}
        known = {key: value for key, value in plain.items() if value not in (None, "")}
        return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in known.items())

    host: dict[str, Any] = {key: getattr(machine, key) for key in SHARED_KEYS}
    host |= {key: f"{host[key] // MIB} MiB" for key in ("shm", "disk_free") if host[key] is not None}
    host["cpu_flags"] = sorted(machine.cpu_flags)
    text = lines({"format": FORMAT, **sizes(machine.memory_total, machine.memory_free), **host})
    for card, alike in groupby(replace(card, selector="") for card in machine.accelerators):
        table = {"kind": card.kind, "name": card.name, "count": len(list(alike))}
        table |= sizes(card.memory_total, card.memory_free)
        table |= {"capability": card.capability, "gfx": card.gfx, "partition": card.partition or None}
        table["integrated"] = None if card.integrated == card.is_integrated_chip else card.integrated
        table["bandwidth"] = f"{card.bandwidth // 10**6} MB" if card.bandwidth else None
        text += "\n[[accelerator]]\n" + lines(table)
    return text
