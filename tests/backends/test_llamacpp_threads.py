"""Our build of llama.cpp runs no more threads than it has free cores."""

import os
import sys

import pytest
from support.commands import Server
from support.engines import WITH_ENGINES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="binds a process to a core"),
]


def test_threads_that_share_a_core_become_one_and_answer_the_same(smollm_float32_gguf, tmp_path):
    def answer(threads, **options):
        log = tmp_path / f"{threads}.log"
        flags = ("--", "--threads", threads, "--log-file", log, "--verbosity", 4)
        with Server(smollm_float32_gguf, *flags, env=WITH_ENGINES, **options) as server:
            question = [{"role": "user", "content": "Name three rivers."}]
            reply = server.chat(messages=question, max_tokens=12).json["choices"][0]["message"]["content"]
        return reply, log.read_text()

    one_core = {min(os.sched_getaffinity(0))}
    crowded, log = answer(4, preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert "1 of 4 threads have a free core" in log
    assert crowded == answer(1)[0]
