"""The format of API keys, in a key file and in STOKER_API_KEY.

A text of one line is one key, whatever characters it has. In a longer text each line is a key, a comment,
or a `[name]` for the keys below it. A named key so takes two lines, and is never mistaken for a bare one.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import StokerError, usage_error
from launcher.files import read_user_text

DEFAULT_NAME = "default"  # of the keys above the first name
METRICS_NAME = "metrics"  # of a key that reads the usage of all, and can do nothing else
COMMENT = r"(?:\s+#.*)?"
NAME_LINE = re.compile(rf"\[\s*(\w[\w .@-]{{0,63}}?)\s*\]{COMMENT}")
QUOTED_KEY = re.compile(rf'"([^"\s](?:[^"]*[^"\s])?)"{COMMENT}')
# Not `name=key` or `name:key`: a server that took such a line for a key would refuse its owner.
BARE_KEY = re.compile(rf"""(?![\w.@-]+[=:,;][^=\s]|["'\[])(\S+){COMMENT}""")
HOW_TO_WRITE = (
    "Write [name] on one line, and that name's keys on the next lines. "
    'Put a key in "quotes" if it has a space or one of =:,; inside.'
)


@dataclass(frozen=True)
class ApiKey:
    name: str
    secret: str = field(repr=False)
    line: int | None = None  # None: it is the whole text
    is_quoted: bool = False

    @property
    def looks_like_no_key(self) -> bool:
        """Whether it is a key only because it is the only line: it begins as a comment or a name does."""
        return self.line is None and self.secret.startswith(("#", "["))


def names_of(keys: Iterable[ApiKey]) -> tuple[str, ...]:
    """The names that may use the API, each once."""
    return tuple(dict.fromkeys(key.name for key in keys if key.name != METRICS_NAME))


def read_keys(path: Path) -> tuple[ApiKey, ...]:
    return parse_keys(read_user_text(path, "key file"), f"the key file {path}")


def parse_keys(text: str, where: str) -> tuple[ApiKey, ...]:
    """At least one key; those for /metrics come last. An error names the line, and never quotes it."""
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text.replace("\ufeff", ""))]
    filled = [(number, line) for number, line in enumerate(lines, start=1) if line]
    if len(filled) == 1:
        return (ApiKey(DEFAULT_NAME, filled[0][1]),)

    keys: dict[str, ApiKey] = {}
    name = None
    for number, line in filled:
        if line.startswith("#"):
            continue
        if heading := NAME_LINE.fullmatch(line):
            name = heading[1]
            continue
        found = QUOTED_KEY.fullmatch(line) or BARE_KEY.fullmatch(line)
        if not found or not found[1].isprintable():
            raise _unreadable(line, f"Line {number} of {where}")
        if name is None and found[1] != line:  # Left alone in the file, all of the line would be the key.
            message = f"Line {number} of {where} has quotes or a comment, and no name above it."
            raise usage_error(message, f"Write [{DEFAULT_NAME}] on a line above it.")
        key = ApiKey(name or DEFAULT_NAME, found[1], number, line.startswith('"'))
        first = keys.setdefault(key.secret, key)
        if first.name != key.name:
            message = f"Lines {first.line} and {number} of {where} give one key two names."
            raise usage_error(message, "Give each name a key of its own.")
    if not keys:
        raise usage_error(f"There is no key in {where}.", "Put one there: `openssl rand -hex 24` makes it.")
    return tuple(sorted(keys.values(), key=lambda key: key.name == METRICS_NAME))


def _unreadable(line: str, where: str) -> StokerError:
    if line.startswith("["):
        fix = "Write [name] alone on its line, with up to 64 letters, digits, spaces and .@-_"
        return usage_error(f"{where} is not a valid name.", fix)
    return usage_error(f"{where} is not one key.", HOW_TO_WRITE)
