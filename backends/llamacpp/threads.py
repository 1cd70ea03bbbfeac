"""How long llama-server's OpenMP threads spin at a barrier before they sleep.

Patch 0003 counts free cores only between graphs. If another program starts during a reply, two threads
share a core, and with libgomp's 300,000 spins the one that waits burns a time slice at every barrier.
"""

import os

from launcher.backend import Job, Setup

from .server_flags import UserFlags

SPINS_PER_THREAD = 1000  # Waking sleepers costs more with more threads.
USERS_CHOICE = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")


def spin_variables(job: Job, setup: Setup) -> dict[str, str]:
    """Only for x86-64: a spin is far shorter on Arm, where this was not measured."""
    computes_on_cpu = setup.device.kind == "cpu" or setup.spills
    is_measured = (job.machine.os, job.machine.arch) == ("linux", "x86_64")
    if not (computes_on_cpu and is_measured) or any(name in os.environ for name in USERS_CHOICE):
        return {}
    threads = UserFlags(job.settings.engine_args).count("--threads") or job.machine.cores
    return {"GOMP_SPINCOUNT": str(SPINS_PER_THREAD * threads)}
