"""vLLM's sleep mode, level 1: the weights move to main memory, and the KV cache is discarded."""

import os

from launcher.backend import GIB, Job, Memory, Setup, Sleep, may_be_unloaded

from . import plugin, releases, sizing

FLAG = "--enable-sleep-mode"
SLEEP_ROUTE = "/v1/stoker/sleep"
WAKE_ROUTE = "/v1/stoker/wake"
ROUTES = ("--middleware", f"{plugin.MODULE}.SleepRoutes")
# Release 0.19 takes pinned memory from torch, which rounds each block up to a power of two.
PINNED_ROUNDING = 1.5
SLEEPER_BYTES = 5 * GIB // 2  # of a card: what a sleeping engine keeps, for a model of up to 48 layers
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def sleep_for(job: Job, release: releases.Release, setup: Setup, memory: Memory) -> Sleep | None:
    """None where sleeping would free nothing, could not fit, or might keep the engine from starting."""
    if not _can_sleep(job, release) or setup.nodes > 1 or setup.copies > 1:
        return None
    rounding = 1 if release is releases.NEWEST else PINNED_ROUNDING
    host_bytes = int(memory.weights * len(setup.devices) * rounding)
    if memory.host + host_bytes > job.machine.memory_total - job.machine.margin(job.machine.host):
        return None
    return Sleep(SLEEP_ROUTE, WAKE_ROUTE, sizing.runtime_bytes(job, setup), host_bytes)


def sleep_options(job: Job) -> tuple[str, ...]:
    return ROUTES if job.arguments.has(FLAG) else (FLAG, *ROUTES)


def room_for_sleepers(job: Job, release: releases.Release) -> int:
    """Otherwise this engine's cache would fill the card, and the engine that left for it would be stopped."""
    return SLEEPER_BYTES if job.settings.on_demand and _can_sleep(job, release) else 0


def _can_sleep(job: Job, release: releases.Release) -> bool:
    device = job.device
    if device.kind != "cuda" or device.integrated or job.machine.wsl:
        return False
    if not may_be_unloaded(job.settings):
        return False
    if job.arguments.has("--no-enable-sleep-mode", "--kv-transfer-config"):  # Some connectors refuse it.
        return False
    expands = any("expandable_segments:True" in os.environ.get(name, "") for name in ALLOCATOR_VARIABLES)
    return release is releases.NEWEST or not expands
