"""Who may use the server."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from launcher.backend.api import HttpError

OPEN_ROUTES = ("/livez", "/readyz", "/health", "/metrics")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


@dataclass(frozen=True)
class Access:
    key: str | None
    origins: tuple[str, ...]
    loopback_host: str | None  # the name that we listen on, if that is loopback

    def check(self, request: web.Request) -> None:
        # A page can point its own name at 127.0.0.1, and then the browser sends that name as Host.
        if self.loopback_host and not self._is_own_host(request.headers.get("Host", "localhost")):
            message = "This server listens on loopback, and answers only to a loopback Host."
            raise HttpError(403, message, "forbidden")
        if (origin := request.headers.get("Origin")) and not self._allows(origin):
            message = "Web pages may not use this server. List theirs with --allow-origin."
            raise HttpError(403, message, "forbidden")
        is_open = request.path in OPEN_ROUTES or request.method == "OPTIONS"
        if self.key and not is_open and not self._has_key(request):
            message = "Send the key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise HttpError(401, message, "invalid_api_key")

    def cors_headers(self, request: web.Request) -> dict[str, str]:
        origin = request.headers.get("Origin")
        if not origin or not self._allows(origin):
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
            "Access-Control-Expose-Headers": "X-Request-Id, Retry-After",
            "Vary": "Origin",
        }

    def _is_own_host(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name == (self.loopback_host or "").lower()

    def _allows(self, origin: str) -> bool:
        return any(allowed.rstrip("/").lower() in ("*", origin.lower()) for allowed in self.origins)

    def _has_key(self, request: web.Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        expected = (self.key or "").encode()
        return any([hmac.compare_digest(key.encode(errors="replace"), expected) for key in offered])  # noqa: C419
