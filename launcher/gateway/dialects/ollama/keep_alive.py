"""`keep_alive`: how long a model stays loaded after a request."""

import math
import re

from launcher.backend.api import HttpError, Json
from launcher.gateway.proxy import EngineProxy

SECONDS_BY_UNIT = {
    "ns": 1e-9,
    "us": 1e-6,
    "\u00b5s": 1e-6,
    "\u03bcs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}
NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
PART = re.compile(rf"({NUMBER})({'|'.join(SECONDS_BY_UNIT)})")
DURATION = re.compile(rf"[-+]?(?:{PART.pattern})+")
BARE_SECONDS = re.compile(rf"[-+]?(?:{NUMBER})")
LONGEST_TEXT = 64
FOREVER = 100 * 365 * 86400  # seconds. Ollama's clients show anything over 20 years as "Forever".


def apply_keep_alive(body: Json, proxy: EngineProxy) -> float | None:
    """Give the model the request's `keep_alive`, and return its seconds. None if there is none."""
    given = body.get("keep_alive", "")
    if given == "":
        return None
    seconds = _read_seconds(given)
    if not 0 <= seconds < FOREVER:
        seconds = math.inf
    proxy.keep_alive(seconds)
    return seconds


def _read_seconds(given: object) -> float:
    """A number of seconds, or a duration as Go writes it, such as 1h30m."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        return given
    if isinstance(given, str) and len(given) <= LONGEST_TEXT:
        if BARE_SECONDS.fullmatch(given):
            return float(given)
        if DURATION.fullmatch(given):
            seconds = sum(float(number) * SECONDS_BY_UNIT[unit] for number, unit in PART.findall(given))
            return -seconds if given.startswith("-") else seconds
    message = 'keep_alive is a number of seconds, or a duration such as "10m" or "1h30m". -1 is for ever.'
    raise HttpError(400, message, param="keep_alive")
