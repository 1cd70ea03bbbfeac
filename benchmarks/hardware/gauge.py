"""The most memory that an engine takes on each of its devices."""

import re
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pynvml

from launcher.hardware import amd, ascend, nvidia

DRIVERS = {"cuda": nvidia.detect, "rocm": amd.detect, "npu": ascend.detect}
SECONDS = 0.05
HOLD_MEMORY = """
import sys, torch
torch.ones(1, device="cuda")
held = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print("held", flush=True)
sys.stdin.read()
"""


class Gauge:
    """Enter it before the engine starts, and set `pid` once it runs."""

    def __init__(self, machine, plan):
        self.pid = None
        self._machine, self._kind, self._count = machine, plan["device"], plan["devices"]
        if self._kind in ("cpu", "mps") or machine.is_profile:
            self.method, self._read = "resident memory", self._resident
        elif plan["memory"]["shared_with_host"]:
            self.method, self._read = "main memory in use", lambda: {"": -psutil.virtual_memory().available}
        elif self._kind in DRIVERS:
            self.method, self._read = "the driver", self._on_cards
        else:
            self.method, self._read = None, dict
        self._uses_nvml = self._kind == "cuda" and not machine.is_profile
        self._done, self._thread = threading.Event(), threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        if self._uses_nvml:
            pynvml.nvmlInit()  # While it is open here, opening it for each sample costs nothing.
        self._before = self._read()
        self._most = dict(self._before)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        if self._uses_nvml:
            pynvml.nvmlShutdown()

    def peaks(self):
        """In bytes, largest first. The plan's cards are those that filled the most."""
        self._sample()
        grown = (self._most[device] - before for device, before in self._before.items())
        return sorted(grown, reverse=True)[: self._count]

    def _watch(self):
        while not self._done.wait(SECONDS):
            self._sample()

    def _sample(self):
        for device, used in self._read().items():
            self._most[device] = max(used, self._most.get(device, used))

    def _on_cards(self):
        cards = DRIVERS[self._kind](self._machine, Path("/")).accelerators
        return {card.selector: card.memory_total - card.memory_free for card in cards}

    def _resident(self):
        with suppress(psutil.Error, OSError):
            if self.pid:
                engine = psutil.Process(self.pid)
                return {"": sum(map(_resident_bytes, [engine, *engine.children(recursive=True)]))}
        return {"": 0}


def _resident_bytes(process):
    """Linux remembers the peak, which covers the loading too."""
    status = Path(f"/proc/{process.pid}/status")
    peak = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return 1024 * int(peak[1]) if peak else process.memory_info().rss


@contextmanager
def leaving_free(free_bytes, python):
    """Another process holds the rest of the card, so the plan and the engine both meet a small one."""
    if free_bytes is None:
        yield
        return
    command = [python, "-c", HOLD_MEMORY, str(free_bytes)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if "held\n" not in holder.stdout:
            raise RuntimeError("--leave-free needs a card with more free than that, and a torch for it.")
        yield
