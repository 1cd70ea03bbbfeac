"""How long a small request waits while another client sends the largest ones, with only the planned memory."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from harness import commands, engines, memory_limit, note, peak_bytes, publish, question, smollm, table
from support.images import about, plain_png

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENGINES = ("transformers", "llamacpp")
CONTEXT = 1024
LONGEST_WAIT = 1


def chat(**fields):
    return CHAT, {**question("Hi", 4), **fields}


def turns(count):
    return chat(messages=[{"role": ("user", "assistant")[at % 2], "content": "a"} for at in range(count - 1)])


def prompts(count):
    return COMPLETIONS, {"prompt": [f"Story {number}:" for number in range(count)], "max_tokens": 4}


def biases(count):
    return chat(logit_bias=dict.fromkeys(map(str, range(count)), -1))


def images(count, side):
    return chat(messages=about(plain_png(255, 0, 0, side, side)) * count)


TEXT_CASES = {
    "a prompt of 30 MB, four at once": [(COMPLETIONS, {"prompt": "word " * 6_000_000})] * 4,
    "a prompt of 262,144 characters, four at once": [(COMPLETIONS, {"prompt": "7" * 2**18})] * 4,
    "`top_logprobs` 49,000": [chat(logprobs=True, top_logprobs=49_000)],
    "`top_logprobs` 20": [chat(logprobs=True, top_logprobs=20)],
    "10,000 messages": [turns(10_000)],
    "4,096 messages": [turns(4096)],
    "100,000 stop strings": [chat(stop=[f"stop {number}" for number in range(100_000)])],
    "64 stop strings of 256 characters": [chat(stop=[f"{number:0256}" for number in range(64)])],
    "`logit_bias` of 49,000": [biases(49_000)],
    "`logit_bias` of 1,024": [biases(1024)],
    "200 prompts": [prompts(200)],
}
IMAGE_CASES = {
    "twenty images of 6000 x 6000": [images(20, 6000)],
    "two images of 5600 x 5600": [images(2, 5600)],
    "100 images of 800 x 800": [images(100, 800)],
}


def ask(server):
    started = time.monotonic()
    server.complete("Hi", max_tokens=1)
    return time.monotonic() - started


def send(server, route, data):
    try:
        return server.request(route, data).status
    except OSError as error:
        return type(error).__name__


def disturbed(server, requests):
    """The statuses of the large requests, and the longest that a small one took meanwhile."""
    encoded = [(route, json.dumps(body).encode()) for route, body in requests]
    with ThreadPoolExecutor(len(encoded)) as pool:
        sent, waits = [pool.submit(send, server, *request) for request in encoded], []
        while not waits or not all(each.done() for each in sent):
            waits.append(ask(server))
    return {each.result() for each in sent}, max(waits)


def measure(model, backend, cases):
    arguments = (model, "--backend", backend, "--context", CONTEXT)
    commands.succeed("prepare", *arguments, timeout=3600)
    total = commands.succeed("plan", *arguments)["memory"]["total"]
    with (
        memory_limit(total) as limited,
        commands.Server(*arguments, program=(*limited, commands.SERVE)) as server,
    ):
        cells = {"nothing": f"{min(ask(server) for _ in range(5)):.2f}"}
        for name, requests in cases.items():
            statuses, wait = disturbed(server, requests)
            cells[name] = (
                f"{wait:.2f}{' **missed**' * (wait >= LONGEST_WAIT)} ({', '.join(map(str, statuses))})"
            )
            note(backend, name, cells[name])
        restarts = int(server.metric("stoker_engine_restarts_total"))
        return cells, restarts, peak_bytes(psutil.Process(server.process.pid))


engines.install("llamacpp")
vision = engines.snapshot("HuggingFaceTB/SmolVLM-256M-Instruct")
runs = {
    backend: [measure(vision, backend, IMAGE_CASES), measure(smollm("135M"), backend, TEXT_CASES)]
    for backend in ENGINES
}
columns = [images_run[0] | text_run[0] for images_run, text_run in runs.values()]
everything = [run for pair in runs.values() for run in pair]
publish(
    "bystander",
    table(
        ["The other client sends", *ENGINES],
        *([name, *(column[name] for column in columns)] for name in ("nothing", *TEXT_CASES, *IMAGE_CASES)),
    ),
    f"Engines that died: {sum(run[1] for run in everything)}. "
    f"The launcher peaked at {max(run[2] for run in everything) / 1e6:.0f} MB (at most 150).",
)
