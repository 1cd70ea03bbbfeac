"""A command run under the keeper, so that it and all its descendants end when we do."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

import psutil

from launcher import workers
from launcher.causes import ExitCode
from launcher.config import is_service_link
from launcher.errors import StokerError
from launcher.process.logs import LogWriter
from launcher.units import KIB
from launcher.workers import keeper

LINES_KEPT = 5000
LONGEST_LINE = 16 * KIB
NOT_INHERITED = ("STOKER_API_KEY", "NOTIFY_SOCKET")
SPAWN_TIMEOUT = 60


def child_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    return {name: value for name, value in inherited.items() if not is_service_link(value)}


def python_module(name: str) -> list[str]:
    """Like `python -m`, but without the working directory on the path: it may be a model's, full of code."""
    clean_path = "import sys; sys.path = [entry for entry in sys.path if entry]"
    run_module = f"import runpy; runpy.run_module({name!r}, run_name='__main__')"
    return [sys.executable, "-c", f"{clean_path}; {run_module}"]


def worker_command(python: Path | str, worker: Path | str) -> tuple[str, ...]:
    """The command that calls a worker's `main(arguments)` in any Python, which need not have Stoker.

    `worker` is the absolute path of your own file, or the name of a module in `launcher.workers`. It may
    import `launcher.workers`, `launcher.chat_formats` and `launcher.grammars`, and modules of its own package
    by relative imports. No `__init__.py` of its own package is run.
    """
    return (str(python), str(workers.FOLDER), str(worker))


class KeptProcess:
    """A child under the keeper. With a `log`, its output goes there and to `on_line`; else to our own."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        *,
        log: Path | None = None,
        on_line: Callable[[str], None] = lambda line: None,
        cwd: Path | None = None,
        stop_signal: int = signal.SIGINT,
        stop_seconds: float = 3,
        cleanup: Sequence[str] = (),
    ) -> None:
        self.log = log
        self.lines: deque[str] = deque(maxlen=LINES_KEPT)
        self.output_bytes = 0
        # Filters each line before it reaches the log, `lines` and `on_line`.
        self.redact: Callable[[str], str | None] | None = None
        self._stop_timeout = stop_seconds + (keeper.CLEANUP_TIMEOUT if cleanup else 0) + 1
        self._reader: threading.Thread | None = None

        launcher_pipe, write_end = os.pipe()
        report_reader, report = os.pipe()
        self._launcher_pipe = open(write_end, "wb")  # noqa: SIM115
        config = {
            "launcher_pipe": launcher_pipe,
            "report": report,
            "signal": stop_signal,
            "grace": stop_seconds,
            "cleanup": cleanup,
        }
        with open(report_reader, "rb", buffering=0) as reported:
            try:
                self._keeper = subprocess.Popen(
                    [sys.executable, "-I", "-S", str(workers.FOLDER), "keeper", json.dumps(config), *command],
                    env=env,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL if log else None,
                    stdout=subprocess.PIPE if log else None,
                    stderr=subprocess.STDOUT if log else None,
                    pass_fds=(launcher_pipe, report),
                    start_new_session=True,
                )
            finally:
                os.close(launcher_pipe)
                os.close(report)
            has_reported = select.select([reported], [], [], SPAWN_TIMEOUT)[0]
            self.pid = int(reported.read(32) or 0) if has_reported else 0  # or minus errno
        if self.pid <= 0:
            self.stop()
            why = os.strerror(-self.pid) if self.pid else "its keeper did not start"
            message = f"Cannot run {command[0]}: {why}."
            raise StokerError("command-failed", message, None, ExitCode.ENGINE_FAILED)
        if log:
            arguments = (self._keeper.stdout, log, on_line)
            self._reader = threading.Thread(target=self._read, args=arguments, daemon=True)
            self._reader.start()

    def __enter__(self) -> "KeptProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait(self, seconds: float) -> int | None:
        """The exit code, as a shell would give it; None while it runs."""
        try:
            code = self._keeper.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self.stop()
        return code if code >= 0 else 128 - code

    def members(self) -> list[psutil.Process]:
        found = []
        for pid in keeper.members(self._keeper.pid):
            with suppress(psutil.Error):
                found.append(psutil.Process(pid))
        return found

    def add_to_log(self, text: str) -> None:
        if self.log:
            with suppress(OSError), open(self.log, "a", encoding="utf-8") as file:
                file.write(text)

    def stop(self) -> None:
        if self._launcher_pipe.closed:
            return
        self._launcher_pipe.close()
        self._keeper.send_signal(signal.SIGCONT)
        keeper.await_exit(self._keeper, self._stop_timeout)
        keeper.end_session(self._keeper.pid)  # In case the keeper itself was killed.
        self._keeper.kill()
        with suppress(subprocess.TimeoutExpired):  # An interrupted wait can leave Popen's lock held.
            self._keeper.wait(1)
        if self._reader:
            self._reader.join(2)

    def _read(self, output: IO[bytes], log: Path, on_line: Callable[[str], None]) -> None:
        with output, closing(LogWriter(log)) as file:
            unfinished = b""
            while chunk := os.read(output.fileno(), 64 * KIB):
                self.output_bytes += len(chunk)
                *lines, unfinished = re.split(rb"[\r\n]", unfinished + chunk)
                if len(unfinished) > LONGEST_LINE:
                    lines.append(unfinished)
                    unfinished = b""
                file.write(self._take(lines, chunk, on_line))
            file.write(self._take([unfinished], b"", on_line))

    def _take(self, lines: list[bytes], chunk: bytes, on_line: Callable[[str], None]) -> bytes:
        """Pass the complete lines of a chunk to `on_line`, and return the bytes to write to the log."""
        redact = self.redact
        texts = [line[:LONGEST_LINE].decode(errors="replace") for line in lines if line.strip()]
        if redact:
            texts = list(filter(None, map(redact, texts)))
            chunk = "".join(f"{text}\n" for text in texts).encode()
        for text in texts:
            self.lines.append(text)
            on_line(text)
        return chunk


class Stopwatch:
    """Measures time without the periods of suspension: a suspended laptop is not a stalled engine."""

    LONGEST_LAP = 2.0

    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        previous = self._last
        self._last = time.monotonic()
        return min(self._last - previous, self.LONGEST_LAP)
