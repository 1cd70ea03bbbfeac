"""The network side of a remote store: the requests that it answers, and the rules for retrying them."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

from launcher.credentials import redact
from launcher.errors import StokerError
from launcher.models.origin import RemoteFile, Snapshot

TIMEOUT = 20  # seconds, for one request
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 15

T = TypeVar("T")
Retry = Literal["never", "in a download", "always"]  # A plan does not wait for a network that is down.
logger = logging.getLogger("stoker")


@dataclass(frozen=True)
class RangeReply:
    chunks: Iterable[bytes]
    is_whole_file: bool  # Some servers ignore the range that was asked for.


@dataclass
class StoreClient(ABC):
    """Its methods raise `StoreUnavailable`, or another StokerError if the store refuses a request."""

    title: str  # what messages call the store
    endpoint: str
    fix_for_outage: ClassVar[str] = "Check the network and HTTPS_PROXY, or give a model's folder."

    @abstractmethod
    def list_files(self, name: str, branch: str) -> tuple[str, Mapping[str, RemoteFile]]:
        """The revision that `branch` stands for now, and its files by their paths."""

    @abstractmethod
    def read_range(
        self, snapshot: Snapshot, path: str, span: range | None
    ) -> AbstractContextManager[RangeReply]:
        """Stream these bytes of a file, or with None all of it."""

    def is_intact(self, snapshot: Snapshot, path: str, arrived: Path) -> bool | None:
        """Check a file that was listed without a hash. None if the store has no way to tell."""
        return None

    def find_quantizations(self, name: str, owner: str | None) -> list[str]:
        """The names of published quantisations of a model, most used first: by one owner, or by anyone."""
        return []

    def find_models(self, words: str) -> list[str]:
        """The models whose names have these words, most used first."""
        return []

    @property
    def capital_title(self) -> str:
        return self.title[0].upper() + self.title[1:]

    def with_retries(self, request: Callable[[], T]) -> T:
        """Retry a request for as long as a plan can wait."""

        def pause(reason: str, seconds: float) -> None:
            logger.warning("%s is not ready: %s. Trying again in %g s.", self.capital_title, reason, seconds)
            time.sleep(seconds)

        backoff = Backoff(pause, ("always",), patience=15, patience_if_asked=70)
        while True:
            try:
                return request()
            except StoreUnavailable as error:
                backoff.after(error)


class StoreUnavailable(StokerError):
    """A request failed because of the network or the server. `asked_pause` is the wait that it asks for."""

    def __init__(
        self, client: StoreClient, reason: str, retry: Retry, asked_pause: float = 0, fix: str | None = None
    ) -> None:
        reason = redact(reason)
        if asked_pause:
            reason += f", and asks for a pause of {asked_pause:.0f} s"
        message = f"Cannot reach {client.title} at {redact(client.endpoint)}: {reason}."
        super().__init__("hub-unreachable", message, fix or client.fix_for_outage)
        self.reason = reason
        self.retry = retry
        self.asked_pause = asked_pause


@dataclass
class Backoff:
    """Exponential backoff over failures in a row."""

    pause: Callable[[str, float], None]  # is given the reason and the seconds
    retries: tuple[Retry, ...]  # the kinds of failure to retry
    patience: float  # seconds
    patience_if_asked: float  # when the server says how long to wait
    _since: float | None = None
    _next_pause: float = FIRST_PAUSE

    def reset(self) -> None:
        self._since = None
        self._next_pause = FIRST_PAUSE

    def after(self, error: StoreUnavailable) -> None:
        """Pause before the next try, or raise the error if there is to be none."""
        self._since = self._since or time.monotonic()
        seconds = max(error.asked_pause, self._next_pause)
        patience = self.patience_if_asked if error.asked_pause else self.patience
        if error.retry not in self.retries or time.monotonic() - self._since + seconds > patience:
            raise error
        self._next_pause = min(2 * self._next_pause, LONGEST_PAUSE)
        self.pause(error.reason, seconds)


def retry_for(status: int) -> Retry:
    return "always" if status in (408, 429) or status >= 500 else "never"


def first_line(error: Exception) -> str:
    return str(error).split("\n")[0].rstrip(".") or type(error).__name__


def retry_after(header: str) -> int:
    """The seconds in a Retry-After header, which holds a number or a date. 0 if it holds neither."""
    if header.isdecimal():
        return int(header)
    with suppress(ValueError):
        return max(0, round(parsedate_to_datetime(header).timestamp() - time.time()))
    return 0
