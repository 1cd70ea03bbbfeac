"""Judges `serve tune` on SmolLM2-135M, started from one thread: the speed that later plans state, against a
client's; and the setting that it finds, against the best of a sweep. Name an engine to run only that one."""

import itertools
import math
import statistics
import sys
import tempfile
from contextlib import ExitStack

from harness import commands, engines, note, publish, smollm, summary, table, tokens_per_second, verdict

from launcher.tuning.client import send
from launcher.tuning.workloads import Sizes, choose_workloads

BUDGET = 90
POOR = ("--threads", "1")
BATCHES = ("128", "256", "512", "1024")
SWEEPS = {
    "llamacpp": {"--threads": ("1", "2"), "--ubatch-size": BATCHES, "--flash-attn": ("auto", "off")},
    "transformers": {"--threads": ("1", "2"), "--step-tokens": BATCHES},
}
WORKLOADS = choose_workloads(Sizes(reply=64, prompt=800, edit=64, top_tokens=0), own=(), clients=1)
FINALISTS, FINAL_ROUNDS = 2, 5
seeds = itertools.count()


def lead(server, other):
    """One round of the tuner's own workloads, in turns."""
    seed, log_ratio = next(seeds), 0
    for workload in WORKLOADS.values():
        bodies = workload.bodies(seed, f"{seed}.")
        order = (server, other) if seed % 2 else (other, server)
        speeds = {each: workload.speed(send(each.url, bodies, 600)) for each in order}
        log_ratio += workload.weight * math.log(speeds[server] / speeds[other])
    return math.exp(log_ratio)


def best_of_sweep(command, env, tuned, grid):
    """One round picks the finalists. Only new rounds count for them, or luck would inflate the best."""
    leads = {}
    with ExitStack() as running:
        servers = {}
        for values in itertools.product(*grid.values()):
            words = tuple(itertools.chain(*zip(grid, values, strict=True)))
            servers[words] = running.enter_context(commands.Server(*command, "--", *words, env=env))
            leads[words] = lead(servers[words], tuned)
            note(*words, f"{leads[words]:.2f}")
            for beaten in sorted(servers, key=leads.get)[:-FINALISTS]:
                servers.pop(beaten).close()
        finals = {
            words: [lead(server, tuned) for _ in range(FINAL_ROUNDS)] for words, server in servers.items()
        }
    best = max(finals, key=lambda words: statistics.median(finals[words]))
    return " ".join(best), [1 / ratio for ratio in finals[best]], len(leads)


def judge(engine):
    with tempfile.TemporaryDirectory() as home:
        env = {**engines.WITH_ENGINES, "STOKER_HOME": home}
        command = (smollm("135M"), "--backend", engine, "--quantize", "none")
        found = commands.run("tune", *command, "--budget", BUDGET, "--json", "--", *POOR, env=env).json
        note(found)
        assert found["ok"]
        plan = commands.succeed("plan", *command, env=env)
        middle = (plan["speed"]["low"] + plan["speed"]["high"]) / 2
        with commands.Server(*command, env=env) as tuned:
            speeds = [tokens_per_second(tuned.url, plan["name"], 1, first=topic) for topic in range(8)]
            best, shares, count = best_of_sweep(command, env, tuned, SWEEPS[engine])
    error = abs(middle / statistics.median(speeds) - 1)
    return {
        "Seconds taken": f"{found['seconds']:.0f} of {BUDGET}",
        "Chosen": found["candidates"][found["winner"]]["label"],
        "Gain over one thread": f"{found['gain']:.2f}",
        "Best of the sweep": f"`{best}`, of {count}",
        "Chosen, to that": verdict(statistics.median(shares), 0.95),
        "Middle of the plan's range, tokens/s": f"{middle:.1f}",
        "A client, tokens/s": summary(speeds),
        "The plan's error": verdict(error, 0.15, at_most=True),
    }


if __name__ == "__main__":
    results = {engine: judge(engine) for engine in [name for name in SWEEPS if name in sys.argv] or SWEEPS}
    rows = (
        [label, *(result[label] for result in results.values())] for label in next(iter(results.values()))
    )
    publish("tuning", table(["", *results], *rows))
