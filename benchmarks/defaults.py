"""`serve` with no flags, beside Ollama's import of the same checkpoint, whole and at 4 bits.

Needs `ollama` on PATH.
"""

import os
import shutil
from contextlib import ExitStack

from harness import commands, engines, launched, note, publish, ratio, smollm, summary, table
from peer_servers import Server, ollama
from peers import TIMES, TITLES, WORK

REPEATS = {"prose": 9, "edit": 3}
IMPORTS = {"Ollama's import": (), "Ollama's 4-bit import": ("--quantize", "q4_K_M")}


def without_links(folder):
    """Ollama follows no symbolic link out of a model's folder."""
    copy = commands.CACHE / "checkpoints" / folder.name
    if not copy.exists():
        shutil.copytree(folder, copy, copy_function=lambda old, new: os.link(os.path.realpath(old), new))
    return copy


def measure(servers):
    results = {name: {work: [] for work in REPEATS} for name in servers}
    for work, repeats in REPEATS.items():
        for seed in range(repeats):
            for name, server in servers.items():
                results[name][work].append(WORK[work](server.url, server.model, seed))
        note(work, {name: result[work] for name, result in results.items()})
    return results


def row(work, results):
    ours = results["serve"][work]
    pairs = [(ours, results[name][work]) for name in IMPORTS]
    leads = [ratio(*reversed(pair)) if work in TIMES else ratio(*pair) for pair in pairs]
    return [
        TITLES[work],
        *(summary(result[work]) for result in results.values()),
        *(f"{n:.2f}" for n in leads),
    ]


def main():
    engines.install("llamacpp", "--from-source")
    folder = smollm("1.7B")
    peers = {name: ollama(without_links(folder), *flags) for name, flags in IMPORTS.items()}
    with ExitStack() as running:
        ours = running.enter_context(commands.Server(folder))
        precisions = [ours.plan["quantization"] or ours.plan["dtype"]]
        for peer in peers.values():
            running.enter_context(launched(*peer))
            shown = commands.request(f"{peer.url}/api/show", {"model": peer.model}).json
            precisions.append(shown["details"]["quantization_level"])
        results = measure({"serve": Server(None, ours.url, "any"), **peers})
    titles = ["", "`serve`", *IMPORTS, "`serve`'s speed to the first", "to the second"]
    publish(
        "defaults", table(titles, ["Precision", *precisions, "", ""], *(row(w, results) for w in REPEATS))
    )


if __name__ == "__main__":
    main()
