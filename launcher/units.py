"""Sizes, counts and versions, as people write them."""

import re

KIB = 1024
MIB = 1024**2
GIB = 1024**3

BYTES_BY_UNIT = {"TiB": 1024**4, "GiB": GIB, "TB": 10**12, "GB": 10**9, "MiB": MIB, "MB": 10**6}
BYTES_BY_UNIT |= {"KiB": KIB, "KB": 10**3, "B": 1}

Version = tuple[int, ...]


class Bytes(int):
    """A size that a user gave. As text it is exact, so that it can be given again in a flag."""

    def __str__(self) -> str:
        unit = next(unit for unit, each in BYTES_BY_UNIT.items() if self % each == 0)
        return f"{self // BYTES_BY_UNIT[unit]}{unit}"


def parse_size(text: str) -> Bytes | None:
    """The bytes in "12GiB", "8.5 GB" or "12G"; None for any other text. G is GB, and Gi is GiB."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) *((?:[kmgt]i?)?)b?", text.strip().lower(), re.A)
    if not found:
        return None
    each = next(each for unit, each in BYTES_BY_UNIT.items() if unit.lower() == f"{found[2]}b")
    return Bytes(round(float(found[1]) * each))


def size(amount: float) -> str:
    """Bytes as text, such as "1.5 GiB"."""
    if abs(amount) >= GIB:
        return f"{amount / GIB:.1f} GiB"
    if abs(amount) >= MIB:
        return f"{amount / MIB:.0f} MiB"
    return f"{amount / KIB:.0f} KiB" if abs(amount) >= KIB else f"{amount:.0f} bytes"


def count(amount: int) -> str:
    return f"{amount / 1e9:.1f}B" if amount >= 1e9 else f"{amount / 1e6:.3g}M"


def parse_version(text: str) -> Version:
    """The first dotted number in `text`: "2.13.0+cpu" gives (2, 13, 0), and no number gives ()."""
    found = re.search(r"\d+(?:\.\d+)*", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def dotted(version: Version) -> str:
    """(12, 1) gives "12.1"."""
    return ".".join(map(str, version))
