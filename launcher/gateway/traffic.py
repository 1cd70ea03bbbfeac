"""What the gateway tells the supervisor about one model's requests."""

import time
from dataclasses import dataclass, field

from launcher.gateway.lone_replies import LoneReplies
from launcher.units import MIB

TELLING_REFUSALS = 3  # One 4xx is the client's mistake. A run of them may be the engine's.
RECENT_BYTES = 2 * MIB


@dataclass
class Traffic:
    """Written by the gateway's thread, and read by the supervisor's."""

    in_flight: int = 0
    waiting: int = 0  # for the engine, as opposed to for a slow client
    answers: int = 0  # rises whenever the engine sends anything, even an error
    progress_time: float = 0  # when it last finished a reply, or went on with a stream
    lone_replies: LoneReplies = field(default_factory=LoneReplies)
    _failures: int = 0  # replies with a 5xx, since the last that succeeded
    _refusals: int = 0  # with a 4xx, likewise
    _error_time: float = 0
    _recent: bytearray = field(default_factory=bytearray)

    @property
    def is_suspect(self) -> bool:
        """The latest replies were errors, so the engine may be broken."""
        return self._failures > 0 or self._refusals >= TELLING_REFUSALS

    @property
    def recent_requests(self) -> str:
        """The JSON that the engine was last sent. Its output may quote that."""
        return bytes(self._recent).decode(errors="replace")

    def note_request(self, body: bytes) -> None:
        self._recent += b"\n" + body[-RECENT_BYTES:]
        del self._recent[:-RECENT_BYTES]

    def note_progress(self) -> None:
        self.progress_time = time.monotonic()

    def note_success(self, asked_at: float) -> None:
        """A reply that began before the last error does not show that the engine still takes requests."""
        if asked_at > self._error_time:
            self._failures = self._refusals = 0
        self.note_progress()

    def note_error(self, status: int) -> None:
        self._error_time = time.monotonic()
        if status >= 500:
            self._failures += 1
        else:
            self._refusals += 1
