"""The most memory that an engine takes on each of its devices."""

import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from launcher.hardware import amd, ascend, nvidia
from launcher.hardware.machine import Machine

DRIVERS = {"cuda": nvidia.detect, "rocm": amd.detect, "npu": ascend.detect}
SECONDS = 0.05


class Gauge:
    """Enter it before the engine starts, and set `pid` once it runs. `plan` is a plan's JSON."""

    def __init__(self, machine: Machine, plan: Mapping[str, Any]) -> None:
        self.pid: int | None = None
        self.method: str | None = None
        self._read: Callable[[], dict[str, int]] = dict
        self._machine = machine
        self._kind = plan["device"]
        self._count = plan["devices"]
        if self._kind in ("cpu", "mps") or machine.is_profile:
            self.method = "resident memory"
            self._read = self._resident
        elif plan["memory"]["shared_with_host"]:
            self.method = "main memory in use"
            self._read = lambda: {"": -psutil.virtual_memory().available}
        elif self._kind in DRIVERS:
            self.method = "the driver"
            self._read = self._on_cards
        self._uses_nvml = self._kind == "cuda" and not machine.is_profile
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Gauge":
        if self._uses_nvml:
            try:
                pynvml.nvmlInit()  # While it is open here, opening it for each sample costs nothing.
            except pynvml.NVMLError:
                self._uses_nvml = False
        self._before = self._read()
        self._most = dict(self._before)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        if self._uses_nvml:
            pynvml.nvmlShutdown()

    def peaks(self) -> list[int]:
        """In bytes, largest first. The plan's cards are those that filled the most."""
        self._sample()
        grown = (self._most[device] - before for device, before in self._before.items())
        return sorted(grown, reverse=True)[: self._count]

    def _watch(self) -> None:
        while not self._done.wait(SECONDS):
            self._sample()

    def _sample(self) -> None:
        for device, used in self._read().items():
            self._most[device] = max(used, self._most.get(device, used))

    def _on_cards(self) -> dict[str, int]:
        cards = DRIVERS[self._kind](self._machine, Path("/")).accelerators
        return {card.selector: card.memory_total - card.memory_free for card in cards}

    def _resident(self) -> dict[str, int]:
        with suppress(psutil.Error, OSError):
            if self.pid:
                engine = psutil.Process(self.pid)
                return {"": sum(map(_resident_bytes, [engine, *engine.children(recursive=True)]))}
        return {"": 0}


def _resident_bytes(process: psutil.Process) -> int:
    """Linux remembers the peak, which covers the loading too."""
    status = Path(f"/proc/{process.pid}/status")
    peak = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return 1024 * int(peak[1]) if peak else process.memory_info().rss
