"""The worker's private HTTP server: a thread for each connection, with the gateway as its one client."""

import hmac
import json
import os
import select
import socket
import socketserver
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler
from queue import Empty
from typing import Any

from .generation_service import GenerationJob, TokenService
from .parameters import ApiError
from .pooling_service import PoolingJob
from .replies import usage
from .sequence import SequenceDelta

KEY_VARIABLE = "STOKER_ENGINE_KEY"
DISCONNECT_POLL = 0.1

Routes = Mapping[str, Callable[[Any], GenerationJob | PoolingJob | dict[str, Any]]]


def serve_in_background(service: TokenService, port: int) -> None:
    threading.Thread(target=_Server(service.routes(), port).serve_forever, daemon=True).start()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, routes: Routes, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.routes = routes
        self.authorization = f"Bearer {os.environ[KEY_VARIABLE]}".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        self._send_json(200 if self.path == "/health" else 404, {})

    def do_POST(self) -> None:
        try:
            body = self._read_body()
            job = self.server.routes[self.path](body)
        except ApiError as error:
            return self._send_json(error.status, error.body)
        except Exception as error:
            traceback.print_exc()
            return self._send_json(500, ApiError(f"The engine failed: {error}", status=500).body)
        if isinstance(job, dict):
            return self._send_json(200, job)
        if isinstance(job, PoolingJob):
            return self._reply_when_ended(job)
        try:
            return self._stream(job) if job.parameters.stream else self._reply(job)
        finally:
            for sequence in job.sequences:
                sequence.ended = True

    def _read_body(self) -> Any:
        data = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), self.server.authorization):
            raise ApiError("This port is private. Use the server's public one.", status=401)
        if self.path not in self.server.routes:
            raise ApiError(f"This engine has no route {self.path}.", status=404)
        return json.loads(data)

    def _reply(self, job: GenerationJob) -> None:
        try:
            deltas = list(self._deltas(job))
        except ApiError as error:
            return self._send_json(error.status, error.body)
        return self._send_json(200, job.replies.whole(deltas, usage(job.sequences, job.parameters.choices)))

    def _reply_when_ended(self, job: PoolingJob) -> None:
        submission = job.submission
        try:
            while not submission.ended.wait(DISCONNECT_POLL):
                self._require_client()
        finally:
            submission.ended.set()
        if submission.error:
            return self._send_json(submission.error.status, submission.error.body)
        return self._send_json(200, job.reply())

    def _stream(self, job: GenerationJob) -> None:
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        try:
            for delta in self._deltas(job):
                self._send_event(json.dumps(job.replies.chunk(delta)))
            if job.parameters.stream_usage:
                self._send_event(
                    json.dumps(job.replies.usage_chunk(usage(job.sequences, job.parameters.choices)))
                )
        except ApiError as error:
            self._send_event(json.dumps(error.body))
        self._send_event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _deltas(self, job: GenerationJob) -> Iterator[SequenceDelta]:
        unfinished = len(job.sequences)
        while unfinished:
            try:
                event = job.events.get(timeout=DISCONNECT_POLL)
            except Empty:
                self._require_client()
                continue
            if isinstance(event, ApiError):
                raise event
            unfinished -= event.finish_reason is not None
            yield event

    def _require_client(self) -> None:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if poll.poll(0) and not self.connection.recv(1, socket.MSG_PEEK):
            raise ConnectionResetError

    def _send_event(self, data: str) -> None:
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

    def _send_json(self, status: int, document: Any) -> None:
        data = json.dumps(document).encode()
        head = f"HTTP/1.1 {status} {self.responses[status][0]}\r\nContent-Type: application/json\r\n"
        self.wfile.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
