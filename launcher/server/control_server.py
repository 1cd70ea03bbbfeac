"""The server's end of the channel that control.py describes."""

import hmac
import json
import secrets
import socketserver
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from launcher.errors import StokerError, during
from launcher.files import write_atomically
from launcher.server.catalog import Catalog
from launcher.server.control import FORMAT, SILENCE_SECONDS
from launcher.server.progress import EVERY_SECONDS, Progress
from launcher.units import MIB
from launcher.workspace import Workspace

LONGEST_REQUEST = MIB


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.catalog = catalog
        self.key = secrets.token_urlsafe()


class _Handler(socketserver.StreamRequestHandler):
    server: _Server
    timeout = SILENCE_SECONDS

    def handle(self) -> None:
        with suppress(OSError, CancelledError):
            if request := self._read_request():
                progress = Progress(partial(self._carry_out, request))
                try:
                    while not wait([progress.result], EVERY_SECONDS).done:
                        stage = progress.stage
                        self._send({"stage": stage and asdict(stage)})
                finally:
                    progress.cancel()
                self._send(progress.result.result())

    def _read_request(self) -> dict[str, Any] | None:
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            request: dict[str, Any] = json.loads(self.rfile.readline(LONGEST_REQUEST))
            if hmac.compare_digest(request["key"], self.server.key):
                return request
        return None

    def _carry_out(self, request: dict[str, Any], watch: Callable[[Workspace], None]) -> dict[str, Any]:
        catalog = self.server.catalog
        try:
            with during("serve"):
                if request["action"] == "unload":
                    return {"ok": True, "name": catalog.unload(request["model"]).proxy.name}
                return {"ok": True, **catalog.load(request["model"], request["flags"], watch).to_json()}
        except StokerError as error:
            return {**error.to_json(), "exit_code": error.exit_code}

    def _send(self, document: dict[str, Any]) -> None:
        self.wfile.write(json.dumps(document).encode() + b"\n")


@contextmanager
def taking_commands(catalog: Catalog, file: Path) -> Iterator[None]:
    """Listen, and write the port and the key to `file`."""
    with _Server(catalog) as server:
        # No polling: the thread ends with the process, which saves a wait at each stop.
        threading.Thread(target=server.serve_forever, args=(None,), name="control", daemon=True).start()
        channel = {"format": FORMAT, "port": server.server_address[1], "key": server.key}
        with suppress(OSError):  # A full disk is no reason to stop a server.
            write_atomically(file, json.dumps(channel), mode=0o600)
        yield
