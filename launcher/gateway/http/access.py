"""Who may use the server."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from aiohttp import web

from launcher.backend.api import HttpError
from launcher.config import Settings
from launcher.errors import StokerError
from launcher.gateway.caller import current_caller
from launcher.gateway.http.keyring import Keyring

OPEN_ROUTES = ("/livez", "/readyz", "/health", "/metrics")
# What is safe to repeat in a command that the user will run.
PLAIN_HOST = re.compile(r"[a-z0-9][a-z0-9._:-]{0,252}")
PLAIN_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]{0,30}://[a-z0-9._:-]{1,260}", re.I)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


def require_key_beyond_loopback(settings: Settings, address: str, has_key: bool) -> None:
    """Refuse to listen at an address that others can reach, unless a key or --no-auth is set."""
    if not (has_key or settings.no_auth or is_loopback(address)):
        message = f"--host {settings.host} would let anyone on the network use the model."
        raise StokerError("auth-required", message)


@dataclass(frozen=True)
class Access:
    keyring: Keyring
    origins: tuple[str, ...]
    loopback_host: str | None  # the name that we listen on, if that is loopback
    hosts: tuple[str, ...]  # other names that lead to it

    async def check(self, request: web.Request) -> None:
        # A page can point its own name at 127.0.0.1, and then the browser sends that name as Host.
        host = _name_in(request.headers.get("Host", "localhost"))
        if self.loopback_host and not self._is_own_host(host):
            raise _refused_host(host)
        origin = request.headers.get("Origin")
        if origin and not self._allows(origin):
            raise _refused_origin(origin)
        await self._identify(request)
        is_front_page = request.path == "/" and request.method in ("GET", "HEAD")
        is_open = is_front_page or request.path in OPEN_ROUTES or request.method == "OPTIONS"
        if not is_open and not self.trusts_caller():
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
        if is_loopback(host) or host == (self.loopback_host or "").lower():
            return True
        return any(_matches(_name_in(allowed), host) for allowed in self.hosts if allowed)

    def _allows(self, origin: str) -> bool:
        return any(_matches(allowed.rstrip("/"), origin) for allowed in self.origins)

    def trusts_caller(self) -> bool:
        """Whether the request has a key for the API, or none is set."""
        return not self.keyring.keys or current_caller().key_name in self.keyring.names

    async def _identify(self, request: web.Request) -> None:
        """Note the name of the request's key. An unknown key may have just been put into the key file."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        if not self.keyring.keys or not any(offered):
            return
        if not self.keyring.name_of(offered):
            await self.keyring.catch_up()
        current_caller().key_name = self.keyring.name_of(offered) or ""


ACCESS = web.AppKey("access", Access)


def _name_in(address: str) -> str:
    """The host's name in HOST[:PORT] or in a URL, in lower case. Empty if it has none."""
    with suppress(ValueError):
        return str(ipaddress.IPv6Address(address))  # A flag may leave out the brackets.
    with suppress(ValueError):
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    return ""


def _matches(pattern: str, text: str) -> bool:
    """In any letter case. A * in the pattern stands for any text."""
    return fnmatchcase(text.lower(), pattern.lower().replace("[", "[[]"))


def _refused_host(host: str) -> HttpError:
    name = host if PLAIN_HOST.fullmatch(host) else "NAME"
    message = (
        "This server listens on loopback, and the request's Host is another name. "
        f"If that is your container's or proxy's, start the server with --allow-host {name}"
    )
    return HttpError(403, message, "forbidden")


def _refused_origin(origin: str) -> HttpError:
    name = origin if PLAIN_ORIGIN.fullmatch(origin) else "ORIGIN"
    message = (
        "A web page may use this server only if its Origin is listed. "
        f"If you trust that page, start the server with --allow-origin {name}"
    )
    return HttpError(403, message, "forbidden")
