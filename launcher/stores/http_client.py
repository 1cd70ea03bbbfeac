"""What the clients of HTTP stores share: proxies, redirects, ranges, and what a failure means."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from urllib.request import getproxies

import httpx2 as httpx

from launcher.credentials import redact_record
from launcher.errors import StokerError
from launcher.stores.proxies import normalize_proxies
from launcher.stores.store_client import (
    TIMEOUT,
    RangeReply,
    StoreClient,
    StoreUnavailable,
    first_line,
    retry_after,
    retry_for,
)

MOST_REDIRECTS = 10

# httpx logs each URL whole, and a program that calls Stoker from Python may keep that log.
logging.getLogger(httpx.__name__).addFilter(redact_record)


def session() -> httpx.Client:
    """The shared HTTP client, for the proxies that the environment names."""
    normalize_proxies()
    return _session(frozenset(getproxies().items()))


@cache
def _session(proxies: frozenset[tuple[str, str]]) -> httpx.Client:
    return httpx.Client(timeout=TIMEOUT, headers={"User-Agent": "stoker"})


def same_origin(first: httpx.URL, second: httpx.URL) -> bool:
    return (first.scheme, first.host, first.port) == (second.scheme, second.host, second.port)


class HttpClient(StoreClient):
    @abstractmethod
    def credentials(self) -> Mapping[str, str]:
        """The headers that say who is asking. They go only to the hosts that `is_own` accepts."""

    @abstractmethod
    def check(self, reply: httpx.Response, name: str, revision: str) -> None:
        """Raise if one of the store's own hosts has refused a request about this model."""

    def is_own(self, url: httpx.URL) -> bool:
        """Whether this is the store, and not a host that it redirects to for a file's bytes."""
        return same_origin(url, httpx.URL(self.endpoint))

    @contextmanager
    def get(
        self, url: str, name: str, revision: str, headers: Mapping[str, str] | None = None
    ) -> Iterator[httpx.Response]:
        """Stream a successful reply. An error inside the block is the store's, unless it is the disk's."""
        with self._translate_errors(), closing(self._send(url, headers or {})) as reply:
            if not reply.is_success:
                reply.read()
                if self.is_own(reply.url):
                    self.check(reply, name, revision)
                raise self.failure(reply)
            yield reply

    @contextmanager
    def get_range(self, url: str, name: str, revision: str, span: range | None) -> Iterator[RangeReply]:
        headers = {"Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        with self.get(url, name, revision, headers) as reply:
            yield RangeReply(reply.iter_bytes(), is_whole_file=reply.status_code != 206)

    def failure(self, reply: httpx.Response, fix: str | None = None, pause: float = 0) -> StoreUnavailable:
        status = reply.status_code
        retry = retry_for(status)
        if retry == "never" and not self.is_own(reply.url):
            retry = "in a download"  # A signed address may have expired, and the next try gets a new one.
        reason = self._at(reply.url, f"it answered {status}")
        pause = retry_after(reply.headers.get("Retry-After", "")) or pause
        return StoreUnavailable(self, reason, retry, pause, fix)

    def _send(self, url: str, headers: Mapping[str, str]) -> httpx.Response:
        client = session()
        request = client.build_request("GET", url, headers=headers)
        credentials = self.credentials()
        for _ in range(MOST_REDIRECTS):
            if self.is_own(request.url):
                request.headers.update(credentials)  # httpx removes them when a redirect leaves the host.
            reply = client.send(request, stream=True)
            if not reply.next_request:
                return reply
            reply.close()
            request = reply.next_request
        raise StoreUnavailable(self, "it redirects in a circle", "never")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ReadError, httpx.RemoteProtocolError) as error:  # A reply was cut off.
            raise StoreUnavailable(self, self._at(error.request.url, first_line(error)), "always") from error
        except (httpx.LocalProtocolError, UnicodeEncodeError):  # Its message would quote the token.
            message = f"The token for {self.title} holds a character that no token has."
            raise StokerError("model-gated", message, "Copy it again, as one line.") from None
        except httpx.InvalidURL:  # So might this, with a part of a password.
            raise StoreUnavailable(self, "that URL or a proxy's is not valid", "never") from None
        except httpx.TransportError as error:
            reason = self._at(error.request.url, first_line(error))
            raise StoreUnavailable(self, reason, "in a download") from error
        except Exception as error:  # A proxy's login page, say, is not the JSON that was expected.
            is_from_the_disk = isinstance(error, OSError) and error.errno
            if isinstance(error, StokerError) or is_from_the_disk:
                raise
            raise StoreUnavailable(self, first_line(error), "never") from error

    def _at(self, url: httpx.URL, reason: str) -> str:
        """Name the host that failed, if it is not the endpoint. A firewall may allow only that."""
        if same_origin(url, httpx.URL(self.endpoint)):
            return reason
        return f"it redirects to {url.netloc.decode()}, which fails ({reason})"
