"""A real generator, embedder and reranker on one port."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from support.commands import ROOT, eventually, in_process
from support.engines import SMOLLM, WITH_ENGINES

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def test_the_example_runs_and_one_engines_death_disturbs_no_other(serve, engine_python, smollm):
    server = serve(SMOLLM, EMBEDDER, RERANKER, env=WITH_ENGINES)
    assert [model["plan"]["task"] for model in server.ready["models"]] == ["generate", "embed", "rerank"]
    printed = subprocess.check_output([sys.executable, ROOT / "examples/retrieval.py", server.url], text=True)
    note, answer = printed.split("Answer:")
    assert ("painted green" in note, "green" in answer.lower()) == (True, True), printed
    assert server.chat(model=EMBEDDER).json["error"]["code"] == "wrong_task"

    def until_it_is_back(ask):
        statuses = []
        while not server.metric("stoker_engine_restarts_total", EMBEDDER):
            statuses.append(ask().status)
        return statuses

    def rank():
        return server.request("/v1/rerank", {"query": "a pet", "documents": ["a car", "a cat"]})

    with ThreadPoolExecutor() as pool:
        others = pool.map(until_it_is_back, [rank, lambda: server.chat(model=SMOLLM, max_tokens=2)])
        eventually(lambda: server.metric("stoker_requests_in_flight"))
        os.kill(server.ready["models"][1]["engine_pid"], signal.SIGKILL)
        assert [set(statuses) for statuses in others] == [{200}, {200}]
    assert server.request("/v1/embeddings", {"input": "back again"}).status == 200
    assert server.metric("stoker_engine_restarts_total") == 1
    listed = in_process("plan", "--config", ROOT / "examples/retrieval.toml", "--profile", "t4")
    assert [plan["name"] for plan in listed["models"]] == [SMOLLM, EMBEDDER, RERANKER]
