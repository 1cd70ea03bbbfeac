"""1,000 mixed sentences through `serve`, beside sentence-transformers in its own process; and the memory."""

import asyncio
import json
import random
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import aiohttp
from harness import commands, engines, note, peak_bytes, post_all, publish, summary, table, verdict
from support.sentence_transformers_reference import MINILM, MS_MARCO, reference_environment, with_modules

SENTENCES = 1000
ROUNDS = 5
WARM_UP = 64
TARGET = 0.9
REFERENCE = "sentence-transformers, in process"
# The clients at once, and the sentences in each request.
LOADS = {
    "one request": (1, SENTENCES),
    "8 clients, 32 sentences a request": (8, 32),
    "64 clients, one each": (64, 1),
}
FOR_MEMORY = (MINILM, "sentence-transformers/all-mpnet-base-v2", MS_MARCO)
SUBJECTS = ["The old librarian", "A freight train", "Our quarterly report", "Every honeybee", "Dr. Okonkwo"]
VERBS = ["describes", "crossed", "depends on", "was delayed by", "misunderstood", "photographed"]
OBJECTS = ["the harbour", "47 invoices", "a thermodynamic limit", "Zürich's tramway", "the user's password"]
LINKS = [", and ", " because ", ", although ", "; meanwhile ", ". Later, "]


def mixed_sentences():
    """From a few words to a paragraph, most of them short, in no order."""
    choose = random.Random(0)

    def clause():
        return " ".join(map(choose.choice, (SUBJECTS, VERBS, OBJECTS)))

    def sentence():
        clauses = min(16, 1 + int(choose.expovariate(0.45)))
        return clause() + "".join(choose.choice(LINKS) + clause() for _ in range(clauses - 1)) + "."

    return [sentence() for _ in range(SENTENCES)]


@contextmanager
def in_process(folder):
    """Yields a function that encodes texts, and gives the seconds."""
    python = reference_environment(engines.install("transformers"))
    tools = Path(engines.__file__).with_name("sentence_transformers_tools.py")
    command = [python, tools, "time_on_request", json.dumps([str(folder)])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:

        def seconds(texts):
            print(json.dumps(texts), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield seconds
        process.kill()


async def served_seconds(url, texts, clients, each):
    """In base64, as OpenAI's client asks."""
    parts = (texts[start : start + each] for start in range(0, len(texts), each))

    async def client(session):
        received = 0
        for part in parts:
            async with session.post(url, json={"input": part, "encoding_format": "base64"}) as reply:
                received += len((await reply.json())["data"])
        return received

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        started = time.monotonic()
        assert sum(await asyncio.gather(*(client(session) for _ in range(clients)))) == len(texts)
        return time.monotonic() - started


def serving(repo):
    return commands.Server(with_modules(repo), "--backend", "transformers")


def speeds():
    """Both stay loaded and take turns, so that a drift in the machine's speed falls on both."""
    texts, results = mixed_sentences(), defaultdict(list)
    with in_process(with_modules(MINILM)) as reference_seconds, serving(MINILM) as server:
        url = f"{server.url}/v1/embeddings"
        reference_seconds(texts[:WARM_UP])
        asyncio.run(served_seconds(url, texts[:WARM_UP], 1, WARM_UP))
        for _ in range(ROUNDS):
            results[REFERENCE].append(SENTENCES / reference_seconds(texts))
            for name, load in LOADS.items():
                results[name].append(SENTENCES / asyncio.run(served_seconds(url, texts, *load)))
            note({name: round(values[-1]) for name, values in results.items()})
    return results


def memory(repo):
    """The engine's peak, after full batches of the longest inputs and of many other lengths."""
    with serving(repo) as server:
        context, predicted = server.plan["context"], server.plan["memory"]["total"]
        texts = ["word " * words for words in (*[context] * 8, *range(1, context, 61))]
        route, body = ("embeddings", {"input": texts})
        if server.plan["task"] == "rerank":
            route, body = "rerank", {"query": "Which word?", "documents": texts}
        post_all(f"{server.url}/v1/{route}", [{**body, "truncate_prompt_tokens": context}] * 4)
        peak = peak_bytes(server.engine)
    return [
        repo.partition("/")[2],
        f"{predicted / 1e6:.0f}",
        f"{peak / 1e6:.0f}",
        verdict(peak / predicted, 1, True),
    ]


def main():
    results = speeds()
    theirs = results.pop(REFERENCE)
    rows = [[REFERENCE, summary(theirs, 0), ""]]
    for name, ours in results.items():
        ratio = statistics.median(our / their for our, their in zip(ours, theirs, strict=True))
        rows.append(
            [
                f"`serve`, {name}",
                summary(ours, 0),
                verdict(ratio, TARGET) if LOADS[name][1] > 1 else f"{ratio:.2f}",
            ]
        )
    publish(
        "embeddings",
        table(["", "Sentences a second", "Ratio (target)"], *rows),
        table(["Model", "Planned, MB", "Peak, MB", "Ratio (target)"], *map(memory, FOR_MEMORY)),
    )


if __name__ == "__main__":
    main()
