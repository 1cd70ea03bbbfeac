"""Eight clients send 200 seeded requests to four models, of which two fit: `serve --on-demand` and Ollama."""

import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from harness import (
    TOPICS,
    commands,
    launched,
    note,
    prepared_gguf,
    publish,
    question,
    ratio,
    smollm,
    summary,
    table,
    verdict,
)
from peer_servers import ollama, on_free_port

REQUESTS = 200
CLIENTS = 8
RUNS = 1 if "--once" in sys.argv else 3
TOKENS = 16
PRECISIONS = ("8bit", "6bit", "5bit", "4bit")  # of one model: four files that answer differently
FLAGS = ("--context", "2048", "--cache-tokens", "4096")  # Ollama's default cache has 4096 tokens too.
FORMS = ("Tell me about {}.", "Write one sentence about {}.", "What do you know of {}?")
SAMPLE_SECONDS = 0.1
SERVE, OLLAMA = "`serve --on-demand`", "Ollama"
HEADERS = {"Content-Type": "application/json"}

# A server with all four models, what it calls them, and a server for each alone.
Contender = namedtuple("Contender", "server names single_servers")


def gguf_files():
    return [prepared_gguf(smollm("135M"), "--quantize", bits) for bits in PRECISIONS]


def budget_for_two(files):
    """Halfway between the two largest models and the three smallest, with Stoker's own processes."""
    needs = sorted(commands.succeed("plan", file, *FLAGS)["memory"]["total"] for file in files)
    return (sum(needs[-2:]) + sum(needs[:3])) // 2 + 200 * 2**20


def contenders(files, budget, folder):
    settings = folder / "models.toml"
    tables = (
        f"[[models]]\nmodel='{file}'\nname='{bits}'\n" for file, bits in zip(files, PRECISIONS, strict=True)
    )
    settings.write_text("".join(tables))
    limit = f"{budget >> 20}MiB"
    ours = on_free_port(commands.SERVE, "--on-demand", "--config", settings, "--max-memory", limit, *FLAGS)
    singles = [on_free_port(commands.SERVE, file, *FLAGS) for file in files]
    found = {SERVE: Contender(ours._replace(model=PRECISIONS[0]), PRECISIONS, singles)}
    servers = [ollama(file, OLLAMA_MAX_LOADED_MODELS="2") for file in files]
    found[OLLAMA] = Contender(servers[0], [server.model for server in servers], servers)
    return found


def seeded_requests(seed):
    """The number of a model, and a prompt."""
    dice = random.Random(seed)
    return [(dice.randrange(4), dice.choice(FORMS).format(dice.choice(TOPICS))) for _ in range(REQUESTS)]


def ask(url, model, prompt):
    """The text, or None for a request that was lost; and the seconds that it took."""
    started = time.monotonic()
    text = None
    with suppress(OSError):
        reply = commands.request(
            f"{url}/v1/chat/completions", {"model": model, **question(prompt, TOKENS)}, HEADERS
        )
        if reply.status == 200:
            text = reply.json["choices"][0]["message"]["content"]
    return text, time.monotonic() - started


def texts_of(url, names, asked):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(lambda each: ask(url, names[each[0]], each[1]), asked))


def different_texts(replies, asked, alone):
    return [each for (text, _), each in zip(replies, asked, strict=True) if text not in (None, alone[each])]


def texts_alone(servers):
    """What each model says to each prompt on a server of its own, one request at a time."""
    alone = {}
    for number, server in enumerate(servers):
        with launched(*server):
            for prompt in (form.format(topic) for form in FORMS for topic in TOPICS):
                alone[number, prompt] = ask(server.url, server.model, prompt)[0]
    return alone


def memory_of(process):
    """Resident bytes of a server's processes, and of the files in memory that it holds open."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            total += member.memory_info().rss
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).startswith("/memfd:"):
                total += link.stat().st_size
    return total


@contextmanager
def sampling_memory(process):
    samples = []
    done = threading.Event()

    def sample():
        while not done.wait(SAMPLE_SECONDS):
            samples.append(memory_of(process))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()


def one_run(contender, alone, asked):
    with launched(*contender.server) as (process, _), sampling_memory(process) as samples:
        started = time.monotonic()
        replies = texts_of(contender.server.url, contender.names, asked)
        seconds = time.monotonic() - started
    return {
        "seconds": seconds,
        "longest": max(took for _, took in replies),
        "lost": sum(text is None for text, _ in replies),
        "different": Counter(each[0] for each in different_texts(replies, asked, alone)),
        "memory": max(samples) / 2**20,
    }


def main():
    files = gguf_files()
    budget = budget_for_two(files)
    with tempfile.TemporaryDirectory() as folder:
        servers = contenders(files, budget, Path(folder))
        alone = {name: texts_alone(servers[name].single_servers) for name in servers}
        runs = {name: [] for name in servers}
        for seed in range(RUNS):
            for name, contender in servers.items():
                runs[name].append(one_run(contender, alone[name], seeded_requests(seed)))
                note(name, runs[name][-1])

    def column(name, key):
        return [run[key] for run in runs[name]]

    asked = Counter(number for seed in range(RUNS) for number, _ in seeded_requests(seed))
    different = [sum(column(name, "different"), Counter()) for name in runs]
    rows = [
        ["All requests, seconds", *(summary(column(name, "seconds")) for name in runs)],
        ["The longest wait, seconds", *(summary(column(name, "longest")) for name in runs)],
        [f"Lost, of {REQUESTS * RUNS}", *(sum(column(name, "lost")) for name in runs)],
        *(
            [f"Another text than alone, of {asked[number]} at {bits}", *(each[number] for each in different)]
            for number, bits in enumerate(PRECISIONS)
        ),
        ["Peak memory, MiB", *(f"{max(column(name, 'memory')):.0f}" for name in runs)],
    ]
    relative_time = ratio(column(SERVE, "seconds"), column(OLLAMA, "seconds"))
    over = max(column(SERVE, "memory")) * 2**20 / budget
    publish(
        "many models",
        table(["", *runs], *rows),
        f"Time against Ollama: {verdict(relative_time, 1, at_most=True)}. "
        f"Peak against the budget of {budget >> 20} MiB: {verdict(over, 1, at_most=True)}.",
    )


if __name__ == "__main__":
    main()
