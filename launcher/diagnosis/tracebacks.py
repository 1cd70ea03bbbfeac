"""Tells the Python exception that ended an engine from those that it survived, or that only follow it."""

import re
from collections.abc import Sequence

# The line before a traceback that the engine prints, and then carries on.
ANNOUNCEMENTS = (b"was found but failed to import", b"Exception ignored ")
_TRACEBACK = rb"Traceback \(most recent call last\):\n(?:[ \t].*\n)*.*"
_CHAINED = rb"\n\n?(?:During handling of|The above exception was).*\n\n?"
SURVIVED = re.compile(
    rb"(?:%b).*\n%b(?:%b%b)*" % (b"|".join(ANNOUNCEMENTS), _TRACEBACK, _CHAINED, _TRACEBACK)
)
EXCEPTION = re.compile(r"(?:^|[\])] )[A-Za-z_.]*(?:Error|Exception)(?::|$)")
# A parent process raises these when its child has failed.
WRAPPER = re.compile(
    r"See root cause above|See stack trace for|initialization failed|process is not alive|failed to start"
    r"|DeadError|CancelledError|ChildFailedError|BrokenPipeError|died unexpectedly"
)


def without_survived(lines: list[bytes]) -> list[bytes]:
    """Blank out the tracebacks that did no harm. The other lines keep their places."""
    text = b"\n".join(lines)
    if not any(words in text for words in ANNOUNCEMENTS):
        return lines
    return SURVIVED.sub(lambda found: b"\n" * found[0].count(b"\n"), text).split(b"\n")


def fatal_exception(lines: Sequence[str]) -> str | None:
    """The line of the last exception that does more than report another process's failure."""
    kept = without_survived([line.encode(errors="replace") for line in lines])
    texts = (line.decode(errors="replace") for line in reversed(kept))
    return next((text for text in texts if EXCEPTION.search(text) and not WRAPPER.search(text)), None)
