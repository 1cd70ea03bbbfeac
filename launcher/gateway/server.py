"""Runs the gateway on a thread of its own, so that the start can be plain blocking code."""

import asyncio
import errno
import logging
import socket
import threading
import time
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import psutil
import uvloop
from aiohttp import web

from launcher.backend.api import HttpError
from launcher.errors import StokerError, usage_error
from launcher.gateway.app import make_app
from launcher.gateway.http.access import Access, is_loopback, require_key_beyond_loopback
from launcher.gateway.http.connections import Connections, most_connections, raise_file_limit
from launcher.gateway.http.keyring import Keyring
from launcher.gateway.proxy import STOPPING, EngineProxy
from launcher.gateway.routing import Router
from launcher.gateway.upstream import Upstream
from launcher.workspace import Workspace

NEXT_REQUEST_SECONDS = 1  # A client that has just been answered may be about to ask again.
NOTICE_SECONDS = 2  # for a load balancer that probes /readyz, to see that the server is stopping
LONGEST_PROBE_PERIOD = 10

T = TypeVar("T")

# It logs a traceback for every malformed request.
logging.getLogger("aiohttp").addHandler(logging.NullHandler())


class Gateway:
    """The public port. Its methods are called from other threads than its own."""

    def __init__(self, workspace: Workspace) -> None:
        settings = workspace.settings
        self.router = Router(on_demand=settings.on_demand)
        self._workspace = workspace
        self.keyring = Keyring(settings, workspace.reporter)
        family, address = _resolve(settings.host, settings.port)
        is_private = is_loopback(address[0])
        require_key_beyond_loopback(settings, address[0], bool(self.keyring.keys))
        self._socket = _listen(family, address)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        access = Access(
            self.keyring, settings.allow_origin, settings.host if is_private else None, settings.allow_host
        )
        raise_file_limit()
        self._clients = Connections()
        app = make_app(self.router, access, self._clients, workspace.reporter)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        self._loop = uvloop.new_event_loop()

    def __enter__(self) -> "Gateway":
        threading.Thread(target=self._loop.run_forever, name="gateway", daemon=True).start()
        self._listener = self.run(self._start())
        self._key_watch = self.submit(self.keyring.follow_file(self._note_key_names))
        return self

    def __exit__(self, *_: object) -> None:
        self._key_watch.cancel()
        self._close_all()
        self._loop.call_soon_threadsafe(self._listener.close)
        self.run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def add_model(self, proxy: EngineProxy) -> None:
        self.router.proxies = (*self.router.proxies, proxy)

    def remove_model(self, proxy: EngineProxy) -> None:
        self.router.proxies = tuple(other for other in self.router.proxies if other is not proxy)
        self.close(proxy, HttpError(503, f"{proxy.name} was removed from the server.", "model_removed"))

    def open(self, proxy: EngineProxy, upstream: Upstream, plan: Mapping[str, Any], sanity: str) -> None:
        async def on_our_thread() -> None:  # Metrics are registered on first use, without a lock.
            metrics = self.router.metrics.of(proxy.name)
            metrics.describe_start(plan, sanity)
            others = [other for other in self.router.proxies if other is not proxy]
            connections = most_connections() // (1 + sum(not other.is_at_rest for other in others)) or 1
            await proxy.open(upstream, plan, connections, metrics, self.keyring.names)

        self.run(on_our_thread())

    def close(self, proxy: EngineProxy, error: HttpError) -> None:
        """End the model's requests with this error, and refuse new ones."""

        async def on_our_thread() -> None:
            await proxy.close(error)
            if self.router.is_down:  # A kept connection would bring its client here, past the load balancer.
                self._clients.close_idle()

        self.run(on_our_thread())

    def submit(self, work: Coroutine[Any, Any, T]) -> "Future[T]":
        """Run a coroutine, such as a proxy's, on the gateway's thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a short coroutine on the gateway's thread, and wait for its result."""
        return self.submit(work).result(timeout=30)

    def drain(self) -> None:
        """Refuse new clients, and give the running requests --drain-timeout to finish.

        A load balancer moves only new connections, so one that is open already gets one more request.
        """
        self.run(self._begin_drain())
        try:
            self._wait_until_drained()
        finally:  # Also after a second Ctrl-C, or the requests would end as if the engine had failed.
            self._close_all()

    def _wait_until_drained(self) -> None:
        if self._is_drained():
            return
        reporter = self._workspace.reporter
        timeout = self._workspace.settings.drain_timeout
        title = f"Finishing {self.router.in_flight} requests (Ctrl-C again stops at once)"
        with reporter.stage("drain", title) as stage:
            while not self._is_drained() and stage.elapsed < timeout:
                time.sleep(0.02)
        if self.router.in_flight:
            cut = f"Requests that were still running after {timeout:g} s are cut: {self.router.in_flight}."
            reporter.warn(f"{cut} --drain-timeout gives them longer.")

    def _note_key_names(self) -> None:
        for proxy in self.router.proxies:
            if proxy.caches and proxy.is_loaded:
                proxy.caches.note_names(self.keyring.names)

    async def _begin_drain(self) -> None:
        self.router.connected_before_drain = set(self._connections())
        now = time.monotonic()
        if now - self.router.last_probe < LONGEST_PROBE_PERIOD:
            self.router.admits_all_until = now + NOTICE_SECONDS
        self.router.is_draining = True
        for proxy in self.router.proxies:
            proxy.is_draining = True

    def _is_drained(self) -> bool:
        if time.monotonic() < self.router.admits_all_until:
            return False
        is_quiet = all(proxy.idle_seconds > NEXT_REQUEST_SECONDS for proxy in self.router.proxies)
        return not self.router.in_flight and (is_quiet or not self._connections())

    def _connections(self) -> list[web.RequestHandler]:
        return self._runner.server.connections if self._runner.server else []

    def _close_all(self) -> None:
        for proxy in self.router.proxies:
            self.close(proxy, HttpError(503, STOPPING, "server_stopping"))

    async def _start(self) -> asyncio.AbstractServer:
        await self._runner.setup()
        assert self._runner.server is not None
        accept = partial(self._clients.accept, self._runner.server)
        return await self._loop.create_server(accept, sock=self._socket, backlog=socket.SOMAXCONN)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        message = f"--host {host} is not an address: {error}."
        raise usage_error(message, "Use 127.0.0.1 or 0.0.0.0.") from error
    family, *_, address = min(found, key=lambda each: each[0])  # IPv4 first
    return family, address


def _listen(family: socket.AddressFamily, address: Any) -> socket.socket:
    host, port = address[:2]
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            fix = f"Stop that program, or use --port {port + 1} (or --port 0, for any free one)."
            raise StokerError("port-in-use", f"Port {port} is in use{_by_whom(port)}.", fix) from error
        if error.errno == errno.EACCES:
            message = f"Only root may open port {port}."
            raise StokerError("permission-denied", message, "Use --port 8000.") from error
        message = f"{host} is not an address of this machine."
        raise usage_error(message, "Use --host 127.0.0.1 or 0.0.0.0.") from error


def _by_whom(port: int) -> str:
    with suppress(psutil.Error):
        for found in psutil.net_connections("tcp"):
            if found.status == psutil.CONN_LISTEN and found.laddr and found.laddr[1] == port and found.pid:
                return f" by {psutil.Process(found.pid).name()} (pid {found.pid})"
    return ""
