"""Running the real command."""

import contextlib
import io
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from typer.main import get_command

from launcher.cli.main import _run, app

ROOT = Path(__file__).parents[2]
STAND_INS = ROOT / "tests/stand_ins"
SERVE = str(Path(sys.executable).with_name("serve"))
# Engines, builds and images take minutes to make, so they are kept between runs.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoker-tests")
TIMEOUT = 600  # only so that a hang fails instead of blocking the run
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def scripted(first="healthy", second="absent"):
    """Variables that add the stand-in engines `scripted` and `fallback`, and say how each behaves."""
    return {
        "PYTHONPATH": str(STAND_INS / "plugin"),
        "SCRIPTED": first,
        "FALLBACK": second,
        "STOKER_NO_INSTALL": "1",
        "STOKER_SHARED_HOME": "",
    }


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        return self.json["error"]


def run(*arguments, env=None, prefix=(), timeout=TIMEOUT, **options):
    command = [*map(str, prefix), SERVE, *map(str, arguments)]
    result = subprocess.run(
        command, env={**os.environ, **(env or {})}, capture_output=True, text=True, timeout=timeout, **options
    )
    assert "Traceback (most recent call last)" not in result.stderr.replace("| Traceback", ""), result.stderr
    return Result(result.returncode, result.stdout, result.stderr)


def in_process(command, *arguments):
    """The real command line, without the cost of a new Python."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        _run([command, "--json", *map(str, arguments)])
    return json.loads(out.getvalue())


def flags_of(command):
    return {flag for parameter in get_command(app).commands[command].params for flag in parameter.opts}


def succeed(*arguments, **options):
    result = run(*arguments, "--json", **options)
    assert result.code == 0, result.err
    return result.json


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descendant(process, word):
    """The child of a keeper that has this word in its command, if it runs yet."""
    with suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
        return next((c for c in children if word in c.cmdline() and "keeper" not in c.cmdline()), None)
    return None


@dataclass
class Reply:
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = [line[5:].strip() for line in self.text.splitlines() if line.startswith("data:")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]


def request(url, body=None, headers=None, method=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        reply = urllib.request.urlopen(
            urllib.request.Request(url, data, headers or {}, method=method), timeout=TIMEOUT
        )
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return Reply(reply.status, reply.headers, reply.read().decode())


class Server:
    def __init__(self, *arguments, env=None, port=0, program=(SERVE,), **options):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, program), "run", "--json", "--port", str(port), *map(str, arguments)],
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=self._log,
            **options,
        )
        self.url = f"http://127.0.0.1:{port}"

    def __enter__(self):
        try:
            return self.wait()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def wait(self):
        assert select.select([self.process.stdout], [], [], TIMEOUT)[0], self.log
        self.ready = json.loads(self.process.stdout.readline() or "{}")
        assert self.ready.get("ok"), self.log
        self.url, self.plan = self.ready["url"], self.ready["plan"]
        return self

    @property
    def log(self):
        return os.pread(self._log.fileno(), 10**7, 0).decode()

    @property
    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def engine(self):
        """The engine's process now, which after a restart is not the one in `ready`."""
        (keeper,) = psutil.Process(self.process.pid).children()
        return min(keeper.children(), key=psutil.Process.create_time)

    @property
    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def request(self, route, body=None, **options):
        return request(self.url + route, body, **options)

    def status(self, route="/readyz"):
        with suppress(OSError):
            return self.request(route).status
        return None

    def chat(self, **fields):
        return self.request(
            "/v1/chat/completions", {"messages": QUESTION, "temperature": 0, "max_tokens": 16, **fields}
        )

    def answer(self, **fields):
        reply = self.chat(**fields)
        assert reply.status == 200, reply.text
        return reply.json["choices"][0]["message"]["content"]

    def complete(self, prompt, **fields):
        reply = self.request("/v1/completions", {"prompt": prompt, "temperature": 0, **fields})
        assert reply.status == 200, reply.text
        return reply.json["choices"][0]

    def metric(self, name, model=None):
        lines = self.request("/metrics").text.splitlines()
        lines = [line for line in lines if model is None or f'model="{model}"' in line]
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(TIMEOUT)

    def close(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.stop()
        self.process.stdout.close()
        self._log.close()
