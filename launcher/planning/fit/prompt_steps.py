"""Gives a setup with experts on the CPU larger steps for its prompts.

Each step copies those experts to the device, so a prompt's time falls nearly as the step grows.
"""

from dataclasses import replace

from launcher.backend import Setup
from launcher.planning.fit.memory_check import MemoryCheck

# A larger step needs a larger buffer. To make room, at most this share of the layers moves its experts too.
MOST_LAYERS_MOVED = 1 / 8


def with_larger_steps(fitted: Setup, check: MemoryCheck) -> Setup:
    """The setup with the largest step that fits. It moves no whole layer to the CPU for that."""
    if not fitted.cpu_expert_layers:
        return fitted
    most = fitted.cpu_expert_layers + max(1, MOST_LAYERS_MOVED * check.job.model.shape.layers)
    further = [
        offload
        for offload in check.backend.offloads(check.job, check.support, fitted)
        if fitted.cpu_expert_layers < offload.cpu_expert_layers <= most
        and offload.cpu_layers == fitted.cpu_layers
    ]
    for tokens in check.support.offload_steps:
        for setup in (fitted, *further):
            trial = replace(setup, step_tokens=tokens)
            if check.fits(trial):
                return trial
    return fitted
