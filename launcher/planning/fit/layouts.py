"""Chooses among a backend's layouts by --devices, --nodes and the engine's own arguments."""

from dataclasses import replace
from typing import NamedTuple

from launcher.backend import Backend, Job, Layout, Support
from launcher.errors import StokerError, usage_error
from launcher.planning.fit.memory_check import MemoryCheck


class Layouts(NamedTuple):
    """The ways to spread a job, best first."""

    single: list[Layout]  # to fit it with
    data_parallel: list[Layout]  # taken only if there is memory to spare


def offered_layouts(backend: Backend, job: Job, support: Support) -> list[Layout]:
    """The backend's layouts for --nodes, within its limit on devices."""
    offered = [layout for layout in backend.layouts(job, support) if layout.nodes == job.settings.nodes]
    if not offered:
        fix = "Leave out --nodes, or choose another engine."
        raise usage_error(f"{job.engine} runs on one node only.", fix)
    return [layout for layout in offered if layout.devices <= _most_devices(job, support)]


def layouts_if_quantized(check: MemoryCheck, quantize: str) -> Layouts:
    """The layouts for weights that the plan itself would quantise, since their kernels take fewer splits."""
    job = replace(check.job, settings=check.job.settings.with_flags(quantize=quantize))
    offered = offered_layouts(check.backend, job, check.support)
    try:
        return layouts_for(replace(check, job=job, estimates={}), offered)
    except StokerError:
        return Layouts([], [])


def layouts_for(check: MemoryCheck, offered: list[Layout]) -> Layouts:
    """The fewest devices come first, and the most copies. Copies need --devices, or `throughput`."""
    job = check.job
    support = check.support
    overrides = check.overrides
    if overrides.tensor_parallel or overrides.pipeline_parallel or overrides.data_parallel:
        return Layouts([_from_arguments(check, _most_devices(job, support))], [])
    single = [layout for layout in offered if layout.copies == 1]
    # A copy does nothing for one client, and `speed` would rather have the devices share each layer.
    copied = [layout for layout in offered if layout.copies > 1 and job.preference != "speed"]
    copied.sort(key=lambda layout: (-layout.devices, -layout.copies))
    if job.settings.devices is None:
        wants_copies = job.preference == "throughput"
        return Layouts(single if job.settings.nodes == 1 else single[-1:], copied if wants_copies else [])
    asked = len(job.devices)
    exact = [layout for layout in single if layout.devices == asked]
    if exact:
        return Layouts(exact, [layout for layout in copied if layout.devices == asked])
    if asked > _most_devices(job, support) or not support.splits_heads:
        message = f"{job.engine} can use only {single[-1].devices} of these devices."
        raise StokerError("parallel-indivisible", message, "Give fewer --devices.")
    counts = " or ".join(str(layout.devices) for layout in single)
    message = f"The model's {check.backend.split_objection(job, support, asked)}."
    raise StokerError("parallel-indivisible", message, f"Give --devices {counts} of them.")


def _most_devices(job: Job, support: Support) -> int:
    if job.device.partition:
        return 1
    return min(len(job.devices), support.most_devices or len(job.devices))


def _from_arguments(check: MemoryCheck, most: int) -> Layout:
    job = check.job
    overrides = check.overrides
    settings = job.settings
    width = overrides.tensor_parallel or 1
    copies = overrides.data_parallel or 1
    stages = max(1, (overrides.pipeline_parallel or 1) // settings.nodes)
    if overrides.tensor_parallel is None and settings.devices and most % (stages * copies) == 0:
        width = most // (stages * copies)
    count = width * stages * copies
    if count > most or (settings.devices and count != most):
        there = f"--devices names {most}" if settings.devices else f"{job.engine} can use {most} here"
        message = f"The arguments after `--` ask for {count} devices, and {there}."
        raise StokerError("parallel-indivisible", message, "Make them agree, or leave the split to the plan.")
    if why := check.backend.split_objection(job, check.support, width):
        job.predict_failure("parallel-indivisible", f"The model's {why}.", "Leave the split to the plan.")
    return Layout(count, stages, copies, settings.nodes)
