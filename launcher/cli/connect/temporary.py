"""A server that a client starts for itself. Later clients may share it, and it ends with the last of them.

Each client holds a shared lock on a file, and the server waits for an exclusive one. The kernel releases
a lock however its owner ends, so a client that is killed leaves no server behind.
"""

import fcntl
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.cli.detach import require_ready
from launcher.cli.options import Session
from launcher.errors import StokerError
from launcher.process.kept import python_module
from launcher.server.registry import ServerRecord, find_server

# The user's settings for a lasting server must not open this one to others, or give it more models.
PRIVATE = {"STOKER_HOST": "127.0.0.1", "STOKER_PORT": "0", "STOKER_ON_DEMAND": "false"}


@contextmanager
def started(session: Session, arguments: Sequence[str]) -> Iterator[ServerRecord]:
    """Run `serve run ARGUMENTS`. Until it is ready it reports to our terminal, and then only to its log."""
    folder = session.folder("servers")
    process = subprocess.Popen(
        [*python_module(__name__), str(folder), "run", "--json", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **PRIVATE},
        start_new_session=True,  # Ctrl-C is for the client.
    )
    assert process.stdin is not None
    assert process.stdout is not None
    lock = _lock_file(folder, process.pid)
    with open(lock, "ab") as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        try:
            require_ready(process, session, "See `serve logs`.")
        except BaseException:
            process.terminate()
            process.wait()
            lock.unlink(missing_ok=True)
            raise
        finally:
            process.stdin.close()
            process.stdout.close()
        with _stopped_if_last(find_server(session.settings.home, str(process.pid)), held.fileno()) as server:
            yield server


@contextmanager
def joined(session: Session, server: ServerRecord) -> Iterator[ServerRecord]:
    """Keep a running server from ending with the client that started it. A lasting one needs nothing."""
    try:
        held = open(_lock_file(session.settings.home / "servers", server.pid), "rb")  # noqa: SIM115
    except FileNotFoundError:
        held = None
    if held is None:
        yield server
        return
    with held:
        if not _try_lock(held.fileno(), fcntl.LOCK_SH):
            raise StokerError("server-not-found", f"The server at {server.url} is stopping.", "Try again.")
        with _stopped_if_last(server, held.fileno()):
            yield server


@contextmanager
def _stopped_if_last(server: ServerRecord, lock: int) -> Iterator[ServerRecord]:
    """The server would stop by itself. Waiting for it means that its memory is free when we return."""
    try:
        yield server
    finally:
        if _try_lock(lock, fcntl.LOCK_EX):
            server.stop()


def _lock_file(folder: Path, pid: int) -> Path:
    return folder / f"{os.uname().nodename}-{pid}.clients"


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _stop_after_the_last_client(lock: Path) -> None:
    os.read(0, 1)  # The first client closes this pipe when the server is ready, or by dying.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with suppress(FileNotFoundError):
        fcntl.flock(os.open(lock, os.O_RDWR), fcntl.LOCK_EX)
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(folder: Path) -> None:
    lock = _lock_file(folder, os.getpid())
    threading.Thread(target=_stop_after_the_last_client, args=(lock,), daemon=True).start()
    try:
        runpy.run_module("launcher", run_name="__main__")
    finally:
        lock.unlink(missing_ok=True)


if __name__ == "__main__":
    _serve(Path(sys.argv.pop(1)))
