"""Every route of every dialect, on both CPU engines, beside the same request to llama-server.

Name a part of a route, such as messages, to time only those.
"""

import json
import statistics
import sys
import time
from contextlib import ExitStack

import route_requests
from harness import commands, engines, launched, note, prepared_gguf, publish, smollm, table
from peer_servers import on_free_port, upstream_llama_server
from support.sentence_transformers_reference import MINILM, MS_MARCO

ENGINES = ("llamacpp", "transformers")
PEER = "llama-server"
ROUNDS = {"small": 31, "large": 7, "long reply": 5}
PAUSE_SECONDS = 0.02  # The threads of the server that had the last turn spin for a while.


def milliseconds(url, body, number):
    encoded = json.dumps(body).replace(route_requests.ROUND, str(number)).encode()
    time.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    reply = commands.request(url, encoded, {"Content-Type": "application/json"})
    elapsed = time.perf_counter() - started
    assert reply.status == 200, (url, reply.text[:500])
    return 1000 * elapsed


def row(case, urls):
    """The servers take turns. The first round fills their caches, and is left out."""
    requests = {name: (url + case.route, case.body) for name, url in urls.items()}
    if case.peers_route:
        requests[PEER] = (urls[PEER] + case.peers_route, case.peers_body)
    _, *rounds = (
        {name: milliseconds(*request, number) for name, request in requests.items()}
        for number in range(1 + ROUNDS[case.size])
    )
    times = [f"{statistics.median(each[name] for each in rounds):.1f}" for name in urls]
    against_peer = statistics.median(each["llamacpp"] / each[PEER] for each in rounds)
    cells = [f"`{case.route}`", case.size, *times, f"{against_peer:.2f}"]
    note(*cells)
    return cells


def rows(model, cases, *peers_flags):
    wanted = [word for word in sys.argv[1:] if not word.startswith("-")] or [""]
    cases = [case for case in cases if any(word in case.route for word in wanted)]
    if not cases:
        return []
    gguf = prepared_gguf(model)
    with ExitStack() as running:
        urls = {}
        for engine in ENGINES:
            server = commands.Server(model, "--backend", engine, "--no-speculation")
            urls[engine] = running.enter_context(server).url
        peer = on_free_port(upstream_llama_server(), "--model", gguf, *peers_flags)
        first = cases[0]
        running.enter_context(
            launched(*peer, probe=(first.peers_route or first.route, first.peers_body or first.body))
        )
        return [row(case, {**urls, PEER: peer.url}) for case in cases]


def main():
    engines.install("llamacpp", "--from-source")
    python = engines.install("transformers")
    words = engines.checkpoint(python, "make", smollm("135M"), engines.OUT, tools="word_model.py")
    found = [
        *rows(words, route_requests.generating()),
        *rows(engines.snapshot(MINILM), route_requests.embedding(), "--embeddings"),
        *rows(engines.snapshot(MS_MARCO), route_requests.reranking(), "--reranking"),
    ]
    titles = ["Route", "Size", *(f"`serve`, {engine}" for engine in ENGINES), PEER, "Ratio on llama.cpp"]
    publish("routes", table(titles, *found))


if __name__ == "__main__":
    main()
