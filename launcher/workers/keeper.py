"""Runs one command, and ends everything that it started when the launcher's pipe closes.

The keeper leads a new session, and the command gets a process group inside it. So the command is never a
session leader (some engines exit then), and a compiler that leaves the group is still found by its session.
The kernel closes the pipe however the launcher dies, `kill -9` included.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CLEANUP_TIMEOUT = 30


def main(arguments: list[str]) -> None:
    config = json.loads(arguments[0])
    launcher_pipe, report = config["launcher_pipe"], config["report"]
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # Daemons that leave the session become our children.
    wake_up, wake_up_writer = os.pipe()
    os.set_blocking(wake_up_writer, False)
    signal.set_wakeup_fd(wake_up_writer)
    for number in (*STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)

    try:
        child = subprocess.Popen(arguments[1:], preexec_fn=_in_child)
    except OSError as error:
        _tell(report, f"{-(error.errno or 1)}")
        sys.exit(127)
    _tell(report, str(child.pid))

    while _is_running(child):
        readable = select.select([launcher_pipe, wake_up], [], [])[0]
        if launcher_pipe in readable or set(os.read(wake_up, 64)) & set(STOP_SIGNALS):
            _ask_to_stop(child, config["signal"], config["grace"])
            break
    if config["cleanup"]:
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(config["cleanup"], capture_output=True, timeout=CLEANUP_TIMEOUT)
    end_session(os.getpid())
    code = child.wait()
    sys.exit(code if code >= 0 else 128 - code)


def members(leader: int) -> Iterator[int]:
    """The living processes in the leader's session or descended from it, without the leader."""
    table = {pid: (parent, session) for pid, parent, session in _processes()}
    for pid in table.keys() - {leader}:
        ancestor = pid
        for _ in table:
            if ancestor not in table or table[ancestor][1] == leader:
                break
            ancestor = table[ancestor][0]
        if ancestor in table:
            yield pid


def await_exit(child: "subprocess.Popen[bytes]", seconds: float) -> None:
    """Wait for a child that is about to end. `Popen.wait` would notice that up to 50 ms late."""
    deadline = time.monotonic() + seconds
    while child.poll() is None and time.monotonic() < deadline:
        time.sleep(0.002)


def end_session(leader: int) -> None:
    deadline = time.monotonic() + 10  # A process inside a stuck driver call cannot be killed.
    while (left := list(members(leader))) and time.monotonic() < deadline:
        for pid in left:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _processes() -> Iterator[tuple[int, int, int]]:
    """The pid, parent and session of every process that is not a zombie."""
    if sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
                state, parent, _, session, *others = stat.read().rpartition(b")")[2].split()
                # A killed process is a zombie at once, and holds its memory until its last thread ends.
                if state != b"Z" or int(others[13]) > 1:
                    yield int(name), int(parent), int(session)
    else:
        for line in subprocess.check_output(["/bin/ps", "-axo", "pid=,ppid=,stat="], text=True).splitlines():
            pid, parent_pid, status = line.split()
            with suppress(OSError):
                if not status.startswith("Z"):
                    yield int(pid), int(parent_pid), os.getsid(int(pid))


def _is_running(child: "subprocess.Popen[bytes]") -> bool:
    """Also reaps the orphans that were handed to us."""
    with suppress(ChildProcessError):
        while child.returncode is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child.pid:
                child.returncode = os.waitstatus_to_exitcode(ended[1])
    return child.returncode is None


def _ask_to_stop(child: "subprocess.Popen[bytes]", number: int, grace: float) -> None:
    with suppress(OSError):
        os.killpg(child.pid, number)
        os.killpg(child.pid, signal.SIGCONT)
        await_exit(child, grace)


def _in_child() -> None:
    os.setpgid(0, 0)
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # For when the launcher and the keeper are killed together.


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


def _tell(descriptor: int, text: str) -> None:
    with suppress(OSError):  # The launcher may be dead already; its pipe then says so.
        os.write(descriptor, text.encode())
    os.close(descriptor)
