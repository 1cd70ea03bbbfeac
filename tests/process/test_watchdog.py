"""What counts as progress. The processes are real, and the clock moves only when a test says so."""

import os
import subprocess
import sys

import psutil
import pytest
from support.commands import eventually

from launcher.process import kept
from launcher.process.watchdog import Watchdog

ON_REQUEST = "import sys, time\nfor line in sys.stdin:\n    exec(line)\n    print(flush=True)"


class Child:
    """Runs one line of Python at a time, and is idle in between."""

    output_bytes = 0

    def __init__(self, process, monkeypatch):
        self.process, self.now = process, 0.0
        monkeypatch.setattr(kept, "time", self)
        self.watchdog = Watchdog()
        self.do("pass")
        self.wait(1)

    def monotonic(self):
        return self.now

    def members(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children()]

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    def wait(self, seconds):
        self.now += seconds
        self.watchdog.tick(self)
        return self.watchdog.idle_seconds


@pytest.fixture
def child(spawn, monkeypatch, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return Child(spawn(sys.executable, "-c", ON_REQUEST, cwd=tmp_path, **pipes), monkeypatch)


def test_idle_time_adds_up_and_a_suspended_machine_adds_little(child):
    assert [child.wait(1), child.wait(1), child.wait(3600)] == [1, 2, 4]


@pytest.mark.parametrize(
    "work",
    [
        "end = time.process_time() + 0.2; all(iter(lambda: time.process_time() < end, False))",
        "open('file', 'wb', buffering=0).write(bytes(4096))",
        "open('/dev/zero', 'rb', buffering=0).read(4096)",
        "held = b'x' * 2**22",
    ],
    ids=["computing", "writing", "reading", "growing"],
)
def test_work_is_progress(child, work):
    assert child.wait(1) == 1
    child.do(work)
    assert child.wait(1) == 0


@pytest.mark.parametrize(
    ("first", "second", "is_progress"),
    [
        ("loaded shard 1", "loaded shard 2", True),
        ("2026-01-01 10:00:01 waiting (5s)", "2026-01-01 10:00:09 waiting (13s)", False),
        ('127.0.0.1:50001 "GET /health" 503', '127.0.0.1:50002 "GET /health" 503', False),
        ("connecting, attempt 1", "connecting, attempt 2", False),
    ],
)
def test_a_line_is_progress_unless_it_repeats_an_earlier_one(child, first, second, is_progress):
    child.watchdog.note_line(first)
    child.wait(1)
    child.watchdog.note_line(second)
    assert (child.watchdog.idle_seconds == 0) == is_progress


def test_a_build_does_not_count_toward_the_start_timeout(child, tmp_path):
    os.symlink("/bin/cat", tmp_path / "cc1plus")
    child.do("import subprocess; compiler = subprocess.Popen('./cc1plus', stdin=subprocess.PIPE)")
    eventually(lambda: child.members()[-1].name() == "cc1plus")
    child.wait(1)
    before = child.watchdog.working_seconds
    child.wait(1)
    assert (child.watchdog.is_building, child.watchdog.working_seconds) == (True, before)
    child.do("compiler.communicate()")
    for _ in range(3):
        child.wait(1)
    assert (child.watchdog.is_building, child.watchdog.working_seconds > before) == (False, True)
