"""The same failure is found however the log is encoded, wrapped or delivered."""

import codecs
import io
import json
import tracemalloc
from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any, BinaryIO, cast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.causes import CAUSES
from launcher.diagnosis import Finding, diagnose, diagnose_text
from launcher.diagnosis.reading import BLOCK, LONGEST_LINE

ERROR = 'OSError: [Errno 28] No space left on device: "/données"'
LOG = f"loading\n{ERROR}\nbye\n"
FINDING = Finding(CAUSES["disk-full"], (ERROR,), confirmed=True)


class Pipe(io.RawIOBase):
    """An unseekable stream that gives at most one of its pieces for each read."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = iter(pieces)
        self.rest = b""

    def readinto(self, buffer: Any) -> int:
        self.rest = self.rest or next(self.pieces, b"")
        piece, self.rest = self.rest[: len(buffer)], self.rest[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)


def diagnose_pipe(pieces: Iterable[bytes]) -> Finding | None:
    return diagnose(cast(BinaryIO, Pipe(pieces)))


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_encodings_through_a_slow_pipe(encoding: str, mark: str) -> None:
    data = f"{mark}{ERROR}\r\n".encode(encoding)
    assert diagnose_pipe(bytes([byte]) for byte in data) == FINDING


@pytest.mark.parametrize(
    "log",
    [
        LOG.replace("No space", "\x1b[1;31mNo\x1b[0m space"),
        LOG.replace("No space", "#033[31mNo space"),
        f" 10%|#\r 20%|##\r{ERROR}",
        json.dumps({"log": f"\x1b[31m{ERROR}\x1b[0m\n", "stream": "stderr"}, separators=(",", ":")),
        json.dumps({"level": "ERROR", "fields": {"message": LOG}}),
        json.dumps({"log": json.dumps({"level": "ERROR", "fields": {"message": LOG}})}),
    ],
    ids=["colour", "syslog", "progress", "docker", "json", "nested-json"],
)
def test_wrappings(log: str) -> None:
    assert diagnose_text(log) == FINDING


def test_utf16_appended_to_utf8() -> None:
    data = b"loading\n" * 500 + codecs.BOM_UTF16_LE + "Disk quota exceeded".encode("utf-16-le")
    finding = diagnose(io.BytesIO(data))
    assert finding is not None
    assert finding.cause.id == "disk-full"


@settings(deadline=None)
@given(st.binary(max_size=20))
def test_stray_bytes_do_not_hide_a_failure(noise: bytes) -> None:
    assert diagnose(io.BytesIO(b"> " + noise + LOG.encode() + noise)) == FINDING


@pytest.mark.parametrize("filler", [b" ", b"\n"])
@pytest.mark.parametrize("edge", [LONGEST_LINE, BLOCK, BLOCK + 1024])
def test_a_message_across_an_edge(edge: int, filler: bytes) -> None:
    data = filler * (edge - 8) + b"Disk quota exceeded" + filler * BLOCK
    finding = diagnose(io.BytesIO(data))
    assert finding is not None
    assert finding.cause.id == "disk-full"


@pytest.mark.parametrize("ending", [b"\n", b" "], ids=["many-lines", "one-line"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(ending: bytes) -> None:
    piece = (b"served a request without any trouble, as the last one was served too" + ending) * 1000
    assert diagnose_text(LOG) == FINDING  # Also builds the tables, which are not the log's doing.
    tracemalloc.start()
    try:
        finding = diagnose_pipe(chain(repeat(piece, 300), [LOG.encode()]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert finding == FINDING
    assert peak < len(piece) * 300 / 4
