"""Logs stay small, keep their newest lines, and can be followed."""

import os
import sys
from contextlib import closing

import pytest

from launcher import workspace
from launcher.config import Settings
from launcher.process import logs
from launcher.process.kept import KeptProcess
from launcher.process.logs import LogReader, LogWriter
from launcher.report import Reporter


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(logs, "LARGEST_PART", 100)


def whole(path):
    with closing(LogReader(path)) as reader:
        return list(reader.new_lines(is_complete=True))


@pytest.mark.parametrize("pieces_between_reads", [1, 7, 14])
def test_a_reader_gets_each_line_once_across_rotations(tmp_path, pieces_between_reads):
    lines = [f"第 {number} 行" for number in range(300)]
    data, seen = "\n".join(lines).encode(), []
    with closing(LogWriter(tmp_path / "a.log")) as writer, closing(LogReader(writer.path)) as reader:
        for count, start in enumerate(range(0, len(data), 7)):  # Pieces end inside lines, and characters.
            writer.write(data[start : start + 7])
            seen += reader.new_lines() if count % pieces_between_reads == 0 else []
        assert [*seen, *reader.new_lines(is_complete=True)] == lines
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.log", "a.log.1"]
    assert 100 <= sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * 107


@pytest.mark.slow
def test_a_long_output_keeps_its_newest_lines(tmp_path):
    command = [sys.executable, "-S", "-c", "for number in range(100_000): print(number)"]
    with KeptProcess(command, os.environ, log=tmp_path / "a.log") as process:
        assert process.wait(60) == 0
    kept = whole(process.log)[1:]
    assert 10 < len(kept) < 30_000
    assert kept == list(map(str, range(100_000 - len(kept), 100_000)))


def test_a_log_that_cannot_be_written_stops_nothing_and_resumes(tmp_path):
    with closing(LogWriter(tmp_path / "later/a.log")) as writer:
        writer.write(b"lost\n")
        writer.path.parent.mkdir()
        writer.write(b"kept\n")
    assert whole(writer.path) == ["kept"]


@pytest.mark.parametrize(("limit", "value"), [("LOGS_KEPT", 2), ("LOG_BYTES_KEPT", 450)])
def test_the_folder_keeps_the_logs_written_last_and_those_in_use(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(workspace, limit, value)
    (folder := tmp_path / "logs").mkdir()
    for name, written in {"a": 9, "b": 1, "c": 2, "d": 3, "e": 8}.items():
        writer = LogWriter(folder / f"{name}.log")
        writer.write(bytes(100))
        writer.write(bytes(100))
        os.utime(writer.path, (written, written))
        if name == "b":
            running = writer
        else:
            writer.close()
    with closing(running):
        workspace.Workspace(Settings(home=tmp_path), Reporter()).new_log("next")
    assert sorted(os.listdir(folder)) == [f"{name}.log{part}" for name in "abe" for part in ("", ".1")]
