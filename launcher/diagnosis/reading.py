"""Turn the bytes of a log into batches of plain UTF-8 lines, in bounded memory."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

BLOCK = 1 << 18
LONGEST_LINE = 4096
_OVERLAP = 512  # Shared by the parts of a folded line, so that no message falls between two of them.
_SAMPLE = 1024

_COLOUR = rb"\x1b\[[0-9;?]{0,40}[A-Za-z]"
_CODE_POINT = rb"\\u([0-9a-fA-F]{4})"
_SPELLED_ESCAPES = (rb"\x1b", rb"\033", b"#033", b"^[", "␛".encode())
# In this order, they also flatten JSON that is nested in JSON.
_JSON_ESCAPES = (
    (rb"\\\"", b'"'),
    (rb"\\", b"\\"),
    (rb"\n", b"\n"),
    (rb"\r", b"\n"),
    (rb"\t", b" "),
    (rb"\"", b'"'),
)


def read_lines(stream: BinaryIO) -> Iterator[list[bytes]]:
    """Yield the log's lines in order, a batch at a time. None is longer than `LONGEST_LINE`."""
    pending = bytearray()
    for chunk in _as_utf8(stream):
        pending += chunk
        if len(pending) < BLOCK:
            continue
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        if len(pending) - end > LONGEST_LINE:
            yield _split(bytes(pending))
            del pending[:-_OVERLAP]
        else:
            yield _split(bytes(pending[:end]))
            del pending[:end]
    yield _split(bytes(pending))


def _as_utf8(stream: BinaryIO) -> Iterator[bytes]:
    head = b""
    while len(head) < _SAMPLE and (more := stream.read(_SAMPLE)):  # A pipe may give a byte at a time.
        head += more
    chunks = chain([head], iter(partial(stream.read, BLOCK), b""))
    if encoding := _wide_encoding(head):
        return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
    return chunks


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        # Two stray bytes can look like a mark, but real UTF-16 logs also hold zeros.
        return "utf-16" if 0 in head else None
    even = head[::2].count(0)
    odd = head[1::2].count(0)
    if abs(even - odd) > len(head) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _split(block: bytes) -> list[bytes]:
    lines = _plain(block).splitlines()
    if max(map(len, lines), default=0) <= LONGEST_LINE:
        return lines
    step = LONGEST_LINE - _OVERLAP
    return [line[start : start + LONGEST_LINE] for line in lines for start in range(0, len(line), step)]


def _plain(block: bytes) -> bytes:
    block = block.replace(b"\0", b"")  # PowerShell appends UTF-16 even to a file that began as UTF-8.
    if b"\\" in block and b'{"' in block:
        block = _unescape(block)
    if b"[" in block:
        for spelling in _SPELLED_ESCAPES:
            if spelling[:1] in block:
                block = block.replace(spelling + b"[", b"\x1b[")
    return re.sub(_COLOUR, b"", block) if b"\x1b" in block else block


def _unescape(block: bytes) -> bytes:
    """Unescape JSON strings without parsing them, since records are often prefixed or cut short."""
    for escape, character in _JSON_ESCAPES:
        block = block.replace(escape, character)
    block = block.replace(b'{"log":"', b"")
    return re.sub(_CODE_POINT, lambda match: chr(int(match[1], 16)).encode(errors="replace"), block)
