"""Tells systemd how the server is doing, by the protocol of sd_notify(3)."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

STATUS_SECONDS = 1
EXTENSION_SECONDS = 120


class Notifier:
    """Does nothing outside a unit of Type=notify. The status is the running `stages`, or else `summary`."""

    def __init__(self, stages: Callable[[], str]) -> None:
        # Removed, so that no child speaks for us: podman would report its container as the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._stages, self.summary = stages, "Planning"
        self._is_starting = True
        self._closed = threading.Event()

    def __enter__(self) -> "Notifier":
        if self._address:
            threading.Thread(target=self._keep_informed, name="notify", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def ready(self) -> None:
        self._is_starting = False
        self._send("READY=1", self._status_line())

    def stopping(self) -> None:
        self._is_starting, self.summary = False, "Stopping"
        self._send("STOPPING=1")

    def _keep_informed(self) -> None:
        # Every stage has a deadline of its own, so systemd's need only catch a launcher that is frozen.
        told = None
        while not self._closed.is_set():
            line = self._status_line()
            if self._is_starting:
                self._send(line, f"EXTEND_TIMEOUT_USEC={EXTENSION_SECONDS * 10**6}")
            elif line != told:
                self._send(line)
            told = line
            self._closed.wait(STATUS_SECONDS)

    def _status_line(self) -> str:
        words = (self._stages() or self.summary).split()  # A newline would begin another field.
        return f"STATUS={' '.join(words):.500}"

    def _send(self, *fields: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(5)
                sender.sendto("\n".join(fields).encode(errors="replace"), self._address)
