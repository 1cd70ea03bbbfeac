"""Short queries of the system, with deadlines: a stuck driver can block a call for ever."""

import os
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from subprocess import DEVNULL
from typing import TypeVar

TIMEOUT = 10.0
CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "var/run/secrets/kubernetes.io")

T = TypeVar("T")


def in_background(probe: Callable[[], T]) -> "Future[T]":
    """Call a function in a daemon thread. Unlike an executor's, it cannot block our exit if it hangs."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(probe())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class ProbeFailed(Exception):
    pass


def run(*command: str | Path, timeout: float = TIMEOUT - 1) -> str:
    name = Path(command[0]).name
    env = {**os.environ, "LC_ALL": "C"}
    try:
        result = subprocess.run(command, stdin=DEVNULL, capture_output=True, timeout=timeout, env=env)
    except subprocess.TimeoutExpired:
        raise ProbeFailed(f"{name} did not answer in {timeout:g} s") from None
    except OSError as error:
        raise ProbeFailed(f"{name} could not be run: {error.strerror}") from error
    if result.returncode:
        said = (result.stderr or result.stdout).decode(errors="replace").strip().splitlines()
        reason = said[-1] if said else f"exit code {result.returncode}"
        raise ProbeFailed(f"{name} failed: {reason}")
    return (result.stdout or result.stderr).decode(errors="replace")


def command_output(*command: str | Path, timeout: float = TIMEOUT - 1) -> str:
    """What a command prints, or nothing if it is missing, fails or hangs."""
    try:
        return run(*command, timeout=timeout)
    except ProbeFailed:
        return ""


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def in_container(root: Path = Path("/")) -> bool:
    """Whether we run in a container. A pod without a service account token has none of the marker files."""
    has_mark = any(os.path.exists(root / mark) for mark in CONTAINER_MARKS)
    return has_mark or in_pod()


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ
