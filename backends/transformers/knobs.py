"""The options of our worker that `serve tune` tries."""

import os
from collections.abc import Iterator
from dataclasses import replace

from launcher.backend import Job, Knob, Setup, thread_counts

from .workers.sizes import STEP_TOKENS

STEPS = {"cpu": (512, 128, 1024)}
STEPS_ON_AN_ACCELERATOR = (1024, 2048, 512)


def knobs_for(job: Job, setup: Setup) -> Iterator[Knob]:
    if setup.device.kind == "cpu":
        cores = job.machine.cores
        threads = Knob.of("threads", ("--threads",), job.arguments, cores, thread_counts(cores))
        variable = os.environ.get("OMP_NUM_THREADS")
        yield (
            replace(threads, value=variable, is_given=True) if variable and not threads.is_given else threads
        )
    steps = STEPS.get(setup.device.kind, STEPS_ON_AN_ACCELERATOR)
    yield Knob.of("batch", ("--step-tokens",), job.arguments, STEP_TOKENS, steps)
