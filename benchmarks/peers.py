"""`serve` on llama.cpp beside llama-server, Ollama and `transformers serve`, on the same GGUF file.

Needs `ollama` and `cmake` on PATH. Name cases, such as 360M, to run only those.
"""

import statistics
import sys
from collections import defaultdict, namedtuple
from contextlib import ExitStack

import workloads
from harness import (
    PAGE,
    commands,
    engines,
    launched,
    note,
    peak_of_tree,
    prepared_gguf,
    publish,
    ratio,
    smollm,
    summary,
    table,
    tokens_per_second,
    verdict,
)
from peer_servers import Server, ollama, on_free_port, upstream_llama_server
from transformers_engine import peer_command

from launcher.server.site import free_port

Case = namedtuple("Case", "size flags repeats")

TITLES = {
    "first": "First answer, s",
    "conversations": "Four conversations, s",
    "edit": "The edit, tokens/s",
    "prose": "1 client, tokens/s",
    "eight": "8 clients, tokens/s",
    "long": "First token of 4,000, s",
    "busy": "Beside a busy core, % of idle",
    "memory": "Peak memory, GB",
}
WORK = {
    "conversations": workloads.conversations_seconds,
    "edit": workloads.edit_tokens_per_second,
    "prose": lambda url, model, seed: tokens_per_second(url, model, 1, first=seed % 8),
    "eight": lambda url, model, seed: tokens_per_second(url, model, 8),
    "long": workloads.long_prompt_seconds,
    "busy": workloads.percent_beside_a_busy_core,
}
CASES = {
    "360M": Case("360M", (), {"conversations": 3, "edit": 9, "prose": 12, "eight": 3, "long": 5, "busy": 9}),
    "4bit": Case("360M", ("--quantize", "4bit"), {"conversations": 1, "edit": 1, "prose": 12, "eight": 3}),
}
BARE, TUNED, OLLAMA, TUNED_OLLAMA = "llama-server", "llama-server, tuned", "Ollama", "Ollama, tuned"
TORCH = "transformers serve"  # It reads no GGUF file.
# A peer that is many times slower gets fewer runs.
FEWER_RUNS = {
    TORCH: {"conversations": 0, "edit": 0, "prose": 4, "eight": 1, "long": 0, "busy": 0},
    BARE: {"busy": 1},
    TUNED: {"long": 1, "busy": 1},
    OLLAMA: {"long": 1, "busy": 1},
    TUNED_OLLAMA: {"long": 1, "busy": 1},
}
TIMES = ("conversations", "long")  # For these, less is better.
TUNING = "--parallel 8 --kv-unified --no-cache-idle-slots --spec-type ngram-simple".split()
# The work, the peers whose best counts, and the ratio to reach.
TARGETS = {
    "360M": [
        ("conversations", (BARE, TUNED, OLLAMA, TUNED_OLLAMA), 0.7),
        ("edit", (OLLAMA, TUNED_OLLAMA), 2),
        ("eight", (TUNED_OLLAMA,), 1.15),
        ("eight", (BARE,), 1.15),
        ("eight", (TORCH,), 6),
        ("prose", (BARE,), 0.95),
        ("prose", (OLLAMA, TUNED_OLLAMA), 1.1),
        ("prose", (TORCH,), 2.5),
        ("long", (BARE,), 1.05),
    ],
    "4bit": [("prose", (BARE,), 0.95)],
}


def servers(case):
    engines.install("llamacpp", "--from-source")
    folder, upstream = smollm(case.size), upstream_llama_server()
    gguf = prepared_gguf(folder, *case.flags)
    found = {
        "serve": on_free_port(commands.SERVE, folder, *case.flags),
        BARE: on_free_port(upstream, "--model", gguf),
        TUNED: on_free_port(upstream, "--model", gguf, *TUNING),
        OLLAMA: ollama(gguf),
        TUNED_OLLAMA: ollama(gguf, OLLAMA_NUM_PARALLEL="8"),
    }
    if not case.flags:
        port = free_port()
        found[TORCH] = Server(peer_command(folder, port), f"http://127.0.0.1:{port}", str(folder))
    return found


def measure(case):
    """The machine's speed drifts by more than the targets allow, so the servers stay up and take turns."""
    contenders = servers(case)
    results = {name: defaultdict(list) for name in contenders}
    for name, server in [*contenders.items()] * 3:
        with launched(*server) as (_, seconds):
            results[name]["first"].append(seconds)
    with ExitStack() as running:
        processes = {name: running.enter_context(launched(*server))[0] for name, server in contenders.items()}
        for work, repeats in case.repeats.items():
            for seed in range(repeats):
                for name, server in contenders.items():
                    if seed < FEWER_RUNS.get(name, {}).get(work, repeats):
                        results[name][work].append(WORK[work](server.url, server.model, seed))
            note(work, {name: result[work] for name, result in results.items()})
        for name, process in processes.items():
            results[name]["memory"].append(peak_of_tree(process) / 1e9)
    return results


def figures(results):
    rows = (
        [title, *(summary(result[work]) if result[work] else "-" for result in results.values())]
        for work, title in TITLES.items()
        if results["serve"][work]
    )
    return table(["", *results], *rows)


def verdicts(results, targets):
    ours, rows = results["serve"], []
    for work, peers, target in targets:
        is_time = work in TIMES
        value, best = (max if is_time else min)((ratio(ours[work], results[p][work]), p) for p in peers)
        rows.append([TITLES[work].rpartition(", ")[0], best, verdict(value, target, at_most=is_time)])
    if ours["busy"]:
        later = statistics.median(ours["first"]) - statistics.median(results[BARE]["first"])
        rows.append(
            ["Beside a busy core", "its idle speed", verdict(statistics.median(ours["busy"]) / 100, 0.4)]
        )
        rows.append(["First answer, seconds later", BARE, verdict(later, 1.5, at_most=True)])
    return table(["`serve`", "Against", "Ratio (target)"], *rows)


def chart(results):
    parts, top = [], 0
    for work in ("conversations", "edit", "eight"):
        medians = {name: statistics.median(found[work]) for name, found in results.items() if found[work]}
        parts.append(f'<text x="160" y="{top + 24}" font-weight="bold">{TITLES[work]}</text>')
        top += 32
        for name, value in medians.items():
            width, colour = 430 * value / max(medians.values()), "#d9480f" if name == "serve" else "#868e96"
            parts.append(
                f'<text x="150" y="{top + 13}" text-anchor="end">{name}</text>'
                f'<rect x="160" y="{top}" width="{width:.0f}" height="16" fill="{colour}"/>'
                f'<text x="{166 + width:.0f}" y="{top + 13}">{value:.0f}</text>'
            )
            top += 20
    size = f'width="640" height="{top + 10}"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([frame, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main():
    for name in [name for name in CASES if name in sys.argv] or CASES:
        results = measure(CASES[name])
        publish(f"peers {name}", figures(results), verdicts(results, TARGETS[name]))
        if name == "360M" and "--write" in sys.argv:
            PAGE.with_name("peers.svg").write_text(chart(results))


if __name__ == "__main__":
    main()
