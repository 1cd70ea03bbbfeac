"""Converting SmolLM2-1.7B from one 3.4 GB pickle, and planning. Run as root, for the memory limit."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from harness import commands, engines, memory_limit, publish, ratio, smollm, summary, table, verdict

LIMIT = 1_500_000_000
REPEATS = 3
BASELINE = "import sys, torch; from safetensors.torch import save_file; save_file(torch.load(sys.argv[1]), sys.argv[2])"


def timed(action):
    os.sync()  # So that no run pays for the writes of the one before.
    started = time.monotonic()
    action()
    return time.monotonic() - started


def main(work):
    python, source, home = engines.install("transformers"), work / "pickle", work / "home"
    engines.in_torch(python, "make_pickle", smollm("1.7B"), source)
    env = {"STOKER_HOME": str(home), **engines.WITH_ENGINES}

    def prepare(prefix=()):
        # The profile gives the same plan with and without the limit.
        commands.succeed(
            "prepare", source, "--profile", "a10", "--backend", "transformers", env=env, prefix=prefix
        )

    times = {key: [] for key in ("baseline", "ours", "limited", "again", "plan")}
    for _ in range(REPEATS):
        baseline = [python, "-c", BASELINE, source / "pytorch_model.bin", work / "baseline.safetensors"]
        times["baseline"].append(timed(lambda: subprocess.run(baseline, check=True)))  # noqa: B023
        (work / "baseline.safetensors").unlink()
        times["ours"].append(timed(prepare))
        shutil.rmtree(home)
        with memory_limit(LIMIT) as prefix:
            times["limited"].append(timed(lambda: prepare(prefix)))
        times["again"].append(timed(prepare))
        times["plan"].append(timed(lambda: commands.succeed("plan", source, env=env)))
        shutil.rmtree(home)
    labels = [
        "`torch.load` and `save_file`",
        "`serve prepare`",
        "the same within 1.5 GB",
        "a second `serve prepare`",
        "`serve plan`",
    ]
    against = {
        key: verdict(ratio(times[key], times["baseline"]), 1.25, at_most=True) for key in ("ours", "limited")
    }
    rows = [
        [label, summary(times[key], 2), against.get(key, "")]
        for label, key in zip(labels, times, strict=True)
    ]
    publish("preparing", table(["", "Seconds", "Ratio (target)"], *rows))


with tempfile.TemporaryDirectory() as folder:
    main(Path(folder))
