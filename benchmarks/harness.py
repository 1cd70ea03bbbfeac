"""What the benchmarks share: servers, clients, and writing the result into docs/performance.md."""

import asyncio
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))  # The tests' engines, models and stand-ins serve here too.

from support import commands, engines  # noqa: E402

from launcher.hardware import host  # noqa: E402

PAGE = ROOT / "docs/performance.md"
TOKENS = 64
TOPICS = ["the sea", "a railway", "bread", "volcanoes", "chess", "the moon", "bees", "a library"]
os.environ["STOKER_HOME"] = str(engines.HOME)


def smollm(size):
    return engines.snapshot(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def prepared_gguf(model, *flags):
    """The file that llama.cpp would serve with these flags."""
    return Path(commands.succeed("prepare", model, "--backend", "llamacpp", *flags)["path"], "model.gguf")


def question(text, tokens=TOKENS):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "temperature": 0}


@contextmanager
def launched(command, url, model, env=None, probe=None):
    """Yields the process, and the seconds from its start to its first answer. `probe` is a route and a body."""
    route, body = probe or ("/v1/chat/completions", {"model": model, **question("Hi", 1)})
    started = time.monotonic()
    # Linux shares the cores out by session, and `serve` starts its engine in a new one.
    apart = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    process = subprocess.Popen(list(map(str, command)), env={**os.environ, **(env or {})}, **apart)

    def answers():
        assert process.poll() is None, f"{command} exited"
        with suppress(OSError):
            return commands.request(url + route, body, {"Content-Type": "application/json"}).status == 200

    try:
        commands.eventually(answers, timeout=600)
        yield psutil.Process(process.pid), time.monotonic() - started
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()


@contextmanager
def memory_limit(limit):
    """Yields a command prefix that enters a child of our own memory cgroup (version 1)."""
    ours = next(
        line.split(":")[2]
        for line in Path("/proc/self/cgroup").read_text().splitlines()
        if ":memory:" in line
    )
    group = Path(f"/sys/fs/cgroup/memory{ours}/stoker-benchmark")
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit))
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "sh"]
    finally:
        group.rmdir()


def post_all(url, bodies, headers=None):
    """The replies to requests sent at once, and the seconds that all took."""

    async def post(session, body):
        async with session.post(url, json=body, raise_for_status=True) as reply:
            return await reply.json()

    async def everything():
        async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session:
            started = time.monotonic()
            replies = await asyncio.gather(*(post(session, body) for body in bodies))
            return replies, time.monotonic() - started

    return asyncio.run(everything())


def tokens_per_second(url, model, clients, headers=None, first=0, tokens=TOKENS):
    topics = (TOPICS[first:] + TOPICS)[:clients]
    bodies = [{"model": model, **question(f"Write a long essay about {topic}.", tokens)} for topic in topics]
    replies, seconds = post_all(f"{url}/v1/chat/completions", bodies, headers)
    return sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def peak_of_tree(process):
    return sum(map(peak_bytes, [process, *process.children(recursive=True)]))


def summary(values, digits=1):
    """The median, and the range if there are several values."""
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def ratio(ours, theirs):
    """The median of the ratios of runs that took turns. One side may have left out the last runs."""
    return statistics.median(mine / other for mine, other in zip(ours, theirs, strict=False))


def verdict(value, target, at_most=False):
    is_met = value <= target if at_most else value >= target
    return f"{value:.2f} ({'at most' if at_most else 'at least'} {target}{'' if is_met else ': **missed**'})"


def table(*rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def publish(name, *blocks):
    """Prints the result and, with --write, puts it between that section's markers."""
    cpu, flags = host.cpu_name_and_flags(Path("/"))
    cores, has_bf16 = host.usable_cores(Path("/")), "avx512_bf16" in flags
    machine = f"{cpu}, {cores} core{'s' * (cores > 1)}, {'with' if has_bf16 else 'no'} AVX-512 bf16"
    text = "\n\n".join([*blocks, f"Measured on: {machine}."])
    print(text)
    if "--write" in sys.argv:
        start, end = f"<!-- {name} -->\n", "\n<!-- end -->"
        before, _, rest = PAGE.read_text().partition(start)
        PAGE.write_text(before + start + text + rest[rest.index(end) :])


def note(*words):
    print(
        *(json.dumps(word) if isinstance(word, dict) else word for word in words), file=sys.stderr, flush=True
    )
