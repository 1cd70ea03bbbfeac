"""Seconds to a first answer: from a start of the server, and from a running one whose model is not loaded.

`serve` gets a GGUF file, or a Hub id that is downloaded. Ollama and llama-server get the same file.
Needs `ollama` and `cmake` on PATH. Name cases, such as 360M, to run only those.
"""

import compileall
import sys
import time
from collections import defaultdict
from contextlib import ExitStack

from harness import (
    ROOT,
    commands,
    engines,
    launched,
    note,
    post_all,
    prepared_gguf,
    publish,
    question,
    ratio,
    smollm,
    summary,
    table,
    verdict,
)
from peer_servers import ollama, on_free_port, upstream_llama_server

ROUNDS = 7
CASES = {
    "360M": ("360M", ()),
    "1.7B-8bit": ("1.7B", ("--quantize", "8bit")),
    "1.7B-4bit": ("1.7B", ("--quantize", "4bit")),
}
FILE, HUB, OLLAMA, BARE = "GGUF file", "Hub id", "Ollama", "llama-server"
NAME = "measured"


def servers(size, flags):
    """Those that load the model at their start, and those that load it for a request."""
    smollm(size)
    hub_id = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    gguf = prepared_gguf(hub_id, *flags)
    ours = {FILE: (gguf,), HUB: (hub_id, *flags)}
    starting = {name: on_free_port(commands.SERVE, *arguments) for name, arguments in ours.items()}
    starting[OLLAMA] = ollama(gguf)
    starting[BARE] = on_free_port(upstream_llama_server(), "--model", gguf)

    on_demand = ("--on-demand", "--idle-unload", 1, "--name", NAME)
    running = {
        name: on_free_port(commands.SERVE, *arguments, *on_demand)._replace(model=NAME)
        for name, arguments in ours.items()
    }
    running[OLLAMA] = ollama(gguf, OLLAMA_KEEP_ALIVE="1s")
    return starting, running


def measure_starts(contenders):
    """The first round is not counted: it fills the page cache, and is `serve`'s first sound start."""
    results = defaultdict(list)
    for _ in range(1 + ROUNDS):
        for name, server in contenders.items():
            with launched(*server) as (_, seconds):
                results[name].append(seconds)
    return {name: seconds[1:] for name, seconds in results.items()}


def measure_loads(contenders):
    results = defaultdict(list)
    with ExitStack() as running:
        processes = [running.enter_context(launched(*server))[0] for server in contenders.values()]
        for turn in range(ROUNDS):
            for name, server in contenders.items():
                commands.eventually(lambda: not any(process.children() for process in processes))
                time.sleep(0.2)
                body = {"model": server.model, **question(f"{turn} is a number.", 1)}
                results[name].append(post_all(f"{server.url}/v1/chat/completions", [body])[1])
    return results


def row(title, results):
    times = [summary(results[name], 2) if name in results else "-" for name in (FILE, HUB, OLLAMA, BARE)]
    ratios = [verdict(ratio(results[name], results[OLLAMA]), 1, at_most=True) for name in (FILE, HUB)]
    return [title, *times, *ratios]


def main():
    for package in ("launcher", "backends"):  # As an install does, even under PYTHONDONTWRITEBYTECODE.
        compileall.compile_dir(ROOT / package, quiet=1)
    engines.install("llamacpp", "--from-source")
    rows = []
    for case in [name for name in CASES if name in sys.argv] or CASES:
        starting, running = servers(*CASES[case])
        rows.append(row(f"{case}, not loaded", measure_loads(running)))
        rows.append(row(f"{case}, warm start", measure_starts(starting)))
        note(*rows[-2:])
    ours = [f"`serve`, {name}" for name in (FILE, HUB)]
    ratios = [f"{name} / Ollama" for name in (FILE, HUB)]
    publish("starts", table(["First answer, s", *ours, OLLAMA, BARE, *ratios], *rows))


if __name__ == "__main__":
    main()
