"""Sizes, counts and versions, as people write them."""

import re

KIB = 1024
MIB = 1024**2
GIB = 1024**3

Version = tuple[int, ...]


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
