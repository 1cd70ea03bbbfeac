"""Which layers the CPU and each device get. The output layer counts as the last layer."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from launcher.backend import Job, Setup

from ..install.binary import LlamaServer
from ..server_flags import UserFlags, offloaded_expert_layers, offloaded_layers


def offloads(job: Job, setup: Setup, server: LlamaServer) -> list[Setup]:
    """Ever more on the CPU. Experts go first: a token uses few of them, so the CPU has little to read."""
    layers = job.model.shape.layers
    with_experts = layers if job.model.weights.expert_values and server.has_flag("--n-cpu-moe") else 0
    steps = [replace(setup, cpu_expert_layers=count) for count in range(1, with_experts + 1)]
    steps += [replace(setup, cpu_expert_layers=with_experts, cpu_layers=count) for count in range(1, layers)]
    # What the user's arguments set stays as it is.
    flags = UserFlags(job.settings.engine_args)
    if offloaded_layers(flags, job.model) is not None:
        steps = [replace(step, cpu_layers=setup.cpu_layers) for step in steps]
    if offloaded_expert_layers(flags, job.model) is not None:
        steps = [replace(step, cpu_expert_layers=setup.cpu_expert_layers) for step in steps]
    return steps


def balanced(sizes: Sequence[int], devices: int) -> list[int]:
    """Where each device's layers end, so that the fullest device holds the least."""
    before = [0, *accumulate(sizes)]

    def ends(room: int) -> list[int]:
        found = [0]
        for _ in range(devices):
            found.append(bisect_right(before, before[found[-1]] + room) - 1)
        return found[1:]

    if devices == 1:
        return [len(sizes)]
    return ends(bisect_left(range(before[-1]), True, key=lambda room: ends(room)[-1] == len(sizes)))


def proportional(layers: int, parts: Sequence[float]) -> list[int]:
    """Where each device's layers end, as the engine reads --tensor-split."""
    return [sum(n * sum(parts) < layers * done for n in range(layers)) for done in accumulate(parts)]
