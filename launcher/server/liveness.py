"""Finds an engine whose process lives, but which answers only errors."""

import time
from concurrent.futures import Future

from launcher.backend.api import HttpError
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway

PROBE_EVERY = 0.5  # seconds
FAILED_PROBES = 3
TOO_MANY_REQUESTS, UNAVAILABLE = 429, 503


class Liveness:
    """An error may be the fault of one request, so it only starts probes: small requests of our own.

    The engine is broken when several fail in a row, and it makes no progress on any other request meanwhile.
    A probe that is slow fails nothing. The watchdog judges that, as it does a client's slow request.
    """

    def __init__(self, proxy: EngineProxy, gateway: Gateway, stall_timeout: float) -> None:
        self._proxy, self._gateway, self._traffic = proxy, gateway, proxy.traffic
        self._stall_timeout = stall_timeout
        self._probe: Future[None] | None = None
        self._probe_time = 0.0
        self._failed_probes = 0

    def is_broken(self, says_it_is_healthy: bool) -> bool:
        """Call it often. It never waits."""
        if self._probe and self._probe.done():
            has_failed = self._has_failed(self._probe, says_it_is_healthy)
            self._failed_probes = self._failed_probes + 1 if has_failed else 0
            self._probe = None
        if self._traffic.progress_time > self._probe_time:
            self._failed_probes = 0
        is_in_doubt = self._failed_probes > 0 or self._traffic.is_suspect or not says_it_is_healthy
        quiet_seconds = time.monotonic() - max(self._probe_time, self._traffic.progress_time)
        if is_in_doubt and not self._probe and quiet_seconds > PROBE_EVERY:
            self._probe_time = time.monotonic()
            self._probe = self._gateway.submit(self._proxy.probe())
        return self._failed_probes >= FAILED_PROBES

    def _has_failed(self, probe: "Future[None]", says_it_is_healthy: bool) -> bool:
        error = None if probe.cancelled() else probe.exception()
        if not isinstance(error, HttpError) or error.status == TOO_MANY_REQUESTS:
            return False
        # Some engines answer a full queue with 503, and a reply that is not streamed shows no progress.
        may_be_full = error.status == UNAVAILABLE and says_it_is_healthy
        return not (may_be_full and self._may_work_on_an_earlier_request())

    def _may_work_on_an_earlier_request(self) -> bool:
        oldest = self._proxy.oldest_arrival()
        silent_seconds = time.monotonic() - max(oldest, self._traffic.progress_time)
        return oldest < self._probe_time - PROBE_EVERY and silent_seconds < self._stall_timeout
