"""The worker's private HTTP server: a thread for each connection, with the gateway as its one client."""

import hmac
import json
import os
import select
import socket
import socketserver
import threading
import traceback
from collections.abc import Mapping
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from .generation_service import Route
from .parameters import ApiError, Body, Json
from .replies import Chunks

KEY_VARIABLE = "STOKER_ENGINE_KEY"


def serve_in_background(routes: Mapping[str, Route], port: int) -> None:
    threading.Thread(target=_Server(routes, port).serve_forever, daemon=True).start()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, routes: Mapping[str, Route], port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.routes = routes
        self.authorization = f"Bearer {os.environ[KEY_VARIABLE]}".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        self._send_json(200 if self.path == "/health" else 404, {})

    def do_POST(self) -> None:
        try:
            body = self._read_body()
            reply = self.server.routes[self.path](body)
        except ApiError as error:
            return self._send_json(error.status, error.body)
        except ConnectionError:
            raise  # The client has gone.
        except Exception as error:
            traceback.print_exc()
            return self._send_json(500, ApiError(f"The engine failed: {error}", status=500).body)
        if isinstance(reply, dict):
            return self._send_json(200, reply)
        with closing(reply):
            return self._stream(reply)

    def _read_body(self) -> Body:
        data = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), self.server.authorization):
            raise ApiError("This port is private. Use the server's public one.", status=401)
        if self.path not in self.server.routes:
            raise ApiError(f"This engine has no route {self.path}.", status=404)
        return Body(json.loads(data), self._require_client)

    def _stream(self, chunks: Chunks) -> None:
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        try:
            for chunk in chunks:
                self._send_event(json.dumps(chunk))
        except ApiError as error:
            self._send_event(json.dumps(error.body))
        self._send_event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _require_client(self) -> None:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if poll.poll(0) and not self.connection.recv(1, socket.MSG_PEEK):
            raise ConnectionResetError

    def _send_event(self, data: str) -> None:
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

    def _send_json(self, status: int, document: Json) -> None:
        data = json.dumps(document).encode()
        head = f"HTTP/1.1 {status} {self.responses[status][0]}\r\nContent-Type: application/json\r\n"
        self.wfile.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
