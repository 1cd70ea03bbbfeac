"""Checks a downloaded object against the hash that its ETag or its headers may hold."""

import base64
import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from launcher.units import MIB

MD5_ETAG = re.compile(r"(?P<md5>[0-9a-f]{32})(?:-(?P<parts>\d+))?")
# The sizes of part that upload tools choose, the most usual first. The last is that of the AWS console.
PART_SIZES = (*(count * MIB for count in (8, 16, 5, 64, 10, 15, 32, 50, 100, 128, 256, 512, 1024)), 17179870)


def stated_md5(headers: Mapping[str, str]) -> str | None:
    with suppress(ValueError):
        return base64.b64decode(headers.get("content-md5", "")).hex() or None
    return None


def is_encrypted_with_a_key(headers: Mapping[str, str]) -> bool:
    """The ETag of such an object looks like an MD5, and is none."""
    method = headers.get("x-amz-server-side-encryption", "")
    return "kms" in method.lower() or "x-amz-server-side-encryption-customer-algorithm" in headers


def matches_etag(file: Path, etag: str) -> bool | None:
    """Whether the file has this ETag. None if it is not a hash, or not one that can be computed.

    An upload in parts gives the MD5 of the parts' MD5s, and their number. Their size must be guessed.
    """
    found = MD5_ETAG.fullmatch(etag.strip('"').lower())
    if not found:
        return None
    if not found["parts"]:
        return md5_of(file) == found["md5"]
    size = file.stat().st_size
    count = int(found["parts"])
    part_sizes = [size] if count == 1 else [each for each in PART_SIZES if -(-size // each) == count]
    if not part_sizes:
        return None
    return any(_md5(b"".join(_part_digests(file, each))).hexdigest() == found["md5"] for each in part_sizes)


def md5_of(file: Path) -> str:
    return _part_digests(file, file.stat().st_size)[0].hex()


def _part_digests(file: Path, part_size: int) -> list[bytes]:
    size = file.stat().st_size
    digests: list[bytes] = []
    with open(file, "rb") as content:
        while not digests or content.tell() < size:
            part = _md5()
            end = content.tell() + part_size
            while chunk := content.read(min(MIB, end - content.tell())):
                part.update(chunk)
            digests.append(part.digest())
    return digests


def _md5(data: bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)
