"""--max-memory, judged by the peak memory of real engines under load."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.engines import WITH_ENGINES

from launcher.units import MIB

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]


def peak_mebibytes(server):
    """The sum of each process's own peak, which is at least the peak of them all."""
    pids = [server.process.pid, *(child.pid for child in server.descendants)]
    peaks = (re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()) for pid in pids)
    return sum(int(found[1]) for found in peaks if found) // 1024


@pytest.mark.parametrize(
    ("backend", "model", "limit"), [("transformers", "smollm", 1500), ("llamacpp", "smollm_gguf", 640)]
)
def test_a_full_cache_stays_within_the_limit(serve, request, engine_python, backend, model, limit):
    flags = ("--backend", backend, "--max-memory", f"{limit}MiB")
    server = serve(request.getfixturevalue(model), *flags, env=WITH_ENGINES)
    plan = server.plan
    assert plan["cache_tokens"] < 8 * 2048, "The limit is too high to matter."

    def complete(first):
        prompt = [first + position % 50 for position in range(plan["cache_tokens"] // 8 - 16)]
        return server.request("/v1/completions", {"prompt": prompt, "max_tokens": 8}).status

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(complete, range(1000, 1800, 100))) == {200}
    peak = peak_mebibytes(server)
    print(
        f"{backend}: {peak} MiB of {limit}; planned {plan['memory']['total'] // MIB}, {plan['cache_tokens']} tokens"
    )
    assert limit / 2 < peak <= limit
