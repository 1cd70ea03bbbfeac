"""Adapts the number of torch's threads to the cores that other programs leave free.

torch's threads meet hundreds of times for each token, so one that has to wait for a core holds up all the
others. While Linux says that they wait, fewer are used.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

SPIN_COUNT = 10_000  # libgomp's 300,000 keeps a core from the very thread that is being waited for.
WINDOW_SECONDS = 0.1  # of computing, between two looks
HARMLESS_WAITING = 0.3  # in cores; the gateway and its clients take some too
SHORTEST_PAUSE = 0.5  # seconds until all threads are tried again; it doubles while they still wait
LONGEST_PAUSE = 8


def shorten_spinning() -> None:
    """Make idle OpenMP threads sleep sooner, unless the user set a policy. Call before importing torch."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))


def follow_free_cores(model: Any) -> None:
    import torch

    if os.environ.get("STOKER_ADAPT_THREADS"):  # The launcher chose their number, not the user.
        count = ThreadCount(torch.get_num_threads(), torch.set_num_threads)
        for module in (model, *_vision_layers(model)):
            module.register_forward_pre_hook(lambda *_: count.before_step())
            module.register_forward_hook(lambda *_: count.after_step())


def _vision_layers(model: Any) -> list[Any]:
    """The layers outside the language model. They run before its forward pass, and for much longer."""
    import torch

    if not hasattr(model.config, "vision_config"):
        return []
    in_decoder = set(model.get_decoder().modules())
    stacks = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return [layer for stack in stacks if stack not in in_decoder for layer in stack]


def waited_seconds() -> dict[int, float]:
    """For each thread that computes, how long it has been ready without a core. Empty outside Linux."""
    serving = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
    waited = {}
    for task in Path("/proc/self/task").glob("*"):
        if int(task.name) not in serving:
            with suppress(OSError):  # It has just ended.
                waited[int(task.name)] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    return waited


class ThreadCount:
    def __init__(
        self,
        most: int,
        use: Callable[[int], None],
        waited: Callable[[], dict[int, float]] = waited_seconds,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._most = self._count = most
        self._use = use
        self._read_waited = waited
        self._clock = clock
        self._began = self._retry = clock()
        self._pause = SHORTEST_PAUSE
        self._open_window()

    def before_step(self) -> None:
        self._began = self._clock()
        if self._count < self._most and self._began >= self._retry:
            self._count = self._most  # Only trying tells: a program of low priority would give way.
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
            self._use(self._count)
            self._open_window()

    def after_step(self) -> None:
        now = self._clock()
        self._computed += now - self._began
        self._began = now  # A step may be inside another.
        if self._computed < WINDOW_SECONDS or self._count == 1:
            return
        before, computed = self._waited, self._computed
        self._open_window()
        waiting = sum(total - before.get(task, 0) for task, total in self._waited.items()) / computed
        if waiting > HARMLESS_WAITING:
            self._count = max(1, self._count - math.ceil(waiting - HARMLESS_WAITING))
            self._retry = self._clock() + self._pause
            if self._pause == SHORTEST_PAUSE:
                print(f"Other programs are busy: using {self._count} of {self._most} threads", flush=True)
            self._use(self._count)
        elif self._count == self._most:
            self._pause = SHORTEST_PAUSE

    def _open_window(self) -> None:
        self._waited, self._computed = self._read_waited(), 0.0
