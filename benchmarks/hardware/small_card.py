"""Makes a large card look like a small one."""

import subprocess
from contextlib import contextmanager

HOLD_MEMORY = """
import sys, torch
torch.ones(1, device="cuda")
held = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print("held", flush=True)
sys.stdin.read()
"""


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
