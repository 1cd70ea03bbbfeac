"""Our build of llama.cpp takes the memory of its KV cache only as that fills."""

import sys

import pytest
from support.commands import Server
from support.engines import WITH_ENGINES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's madvise")]

BYTES_PER_TOKEN = 23_040  # 30 layers, 3 heads of 64 values, keys and values, 16 bits


def test_the_cache_takes_memory_as_it_fills(smollm_gguf):
    tokens = 65_536
    with Server(smollm_gguf, "--cache-tokens", tokens, env=WITH_ENGINES) as server:
        idle = server.engine.memory_info().rss
        assert idle < tokens * BYTES_PER_TOKEN / 2
        reply = server.complete("lamp river seven cloud " * 250 + "lamp river", max_tokens=2)
        assert reply["text"] == " seven cloud"
        assert server.engine.memory_info().rss > idle + 900 * BYTES_PER_TOKEN
