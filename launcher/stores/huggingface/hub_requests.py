"""Asking the Hub: what its failures mean, and which of them are worth another try."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import TimeoutError as NoAnswer
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from launcher.errors import StokerError

TIMEOUT = 20
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 15
# By name: the HTTP library, and so its error types, varies with the release of the Hub's client.
CUT_OFF = frozenset({"ReadError", "RemoteProtocolError"})
ANY_NETWORK_ERROR = frozenset({"TransportError", "ConnectionError"})

T = TypeVar("T")
logger = logging.getLogger("stoker")


def _say_and_sleep(why: str, seconds: float) -> None:
    logger.warning("The Hub is not ready: %s. Trying again in %g s.", why, seconds)
    time.sleep(seconds)


@dataclass
class Backoff:
    """The pauses after failures in a row. The defaults suit a plan, which must end soon either way."""

    patience: float = 15  # seconds
    patience_if_asked: float = 70  # when the Hub says how long to wait
    network_errors: frozenset[str] = CUT_OFF
    sleep: Callable[[str, float], None] = _say_and_sleep
    _since: float | None = None
    _pause: float = FIRST_PAUSE

    def reset(self) -> None:
        self._since, self._pause = None, FIRST_PAUSE

    def after(self, error: Exception) -> None:
        """Pauses, or raises the error if it will not pass in time."""
        status = _status(error)
        is_network = any(kind.__name__ in self.network_errors for kind in type(error).__mro__)
        if not (status in (408, 429) or status >= 500 or is_network):
            raise error
        self._since = self._since or time.monotonic()
        asked = _asked_pause(error)
        pause = max(asked, self._pause)
        if time.monotonic() - self._since + pause > (self.patience_if_asked if asked else self.patience):
            raise error
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        self.sleep(_describe(error), pause)


def with_retries(request: Callable[[], T]) -> T:
    backoff = Backoff()
    while True:
        try:
            return request()
        except Exception as error:
            backoff.after(error)


@contextmanager
def request_file(repo: str, commit: str, name: str, part: range | None) -> Iterator[Any]:
    """The streamed reply. A mirror that ignores ranges sends the whole file, with status 200."""
    headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
    if part:
        headers["Range"] = f"bytes={part.start}-{part.stop - 1}"
    url = hub.hf_hub_url(repo, name, revision=commit)
    with hub.get_session().stream(
        "GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True
    ) as reply:
        hf_raise_for_status(reply)
        yield reply


@contextmanager
def hub_errors(repo: str, revision: str) -> Iterator[None]:
    """Say what each of the Hub's failures means."""
    token_advice = "set HF_TOKEN to a token that may read it"
    try:
        yield
    except errors.GatedRepoError as error:
        fix = f"Accept its terms at {constants.ENDPOINT}/{repo}, and {token_advice}."
        raise StokerError("model-gated", f"{repo} is gated.", fix) from error
    except errors.RevisionNotFoundError as error:
        fix = "Give --revision a branch, tag or commit that exists."
        raise StokerError("model-not-found", f"{repo} has no revision {revision}.", fix) from error
    except StokerError:
        raise
    except Exception as error:
        status = 404 if isinstance(error, errors.HFValidationError) else _status(error)
        if status in (400, 401, 403, 404):
            wanted = "model" if revision == "main" else f"model at revision {revision}"
            message = (
                f"There is no folder {repo} here, and the Hub shows no such {wanted} (it answered {status})."
            )
            fix = f"Check the spelling. If the model is private, {token_advice}."
            raise StokerError("model-not-found", message, fix) from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise
        fix_for_limit = "Try again later, or set HF_TOKEN, which raises the limit." if status == 429 else None
        message = f"Cannot reach the Hub at {constants.ENDPOINT}: {_describe(error)}."
        raise StokerError("hub-unreachable", message, fix_for_limit) from error


def _describe(error: Exception) -> str:
    if status := _status(error):
        asked = _asked_pause(error)
        return f"it answered {status}" + (f", and asks for a pause of {asked:.0f} s" if asked else "")
    if isinstance(error, NoAnswer):
        return "it did not answer in time"
    return str(error).split("\n")[0].rstrip(".") or type(error).__name__


def _status(error: Exception) -> int:
    return int(error.response.status_code) if isinstance(error, errors.HfHubHTTPError) else 0


def _asked_pause(error: Exception) -> float:
    """Retry-After is seconds or a date. The Hub itself gives the seconds as `t` in its RateLimit header."""
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    asked = headers.get("Retry-After") or headers.get("RateLimit", "").partition(";r=0;t=")[2]
    with suppress(ValueError):
        seconds = int(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time()
        return max(0, round(seconds))
    return 0
