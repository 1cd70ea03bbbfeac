"""An HTTP server on loopback whose downloads can be counted, held, cut, damaged or slowed."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

MOST_READ_BY_A_PLAN = 2**20


class Loopback(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # the path and the headers of each
        self.downloaded = []
        self.bytes_sent = 0
        self.refusals = []  # (words in the path, status, headers): each is used once
        self.corrupt = {}  # a file's name: how many more times it is sent with zeroes in its middle
        self.pause = 0  # seconds after each piece
        self.cut_after = None  # bytes of one reply
        self.hold_at = None  # bytes in all
        self.is_holding = threading.Event()
        self.counting = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_away()

    def go_away(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


class LoopbackHandler(BaseHTTPRequestHandler):
    """A subclass has `answer`."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        for refusal in self.server.refusals:
            if refusal[0] in unquote(self.path):
                self.server.refusals.remove(refusal)
                return self.reply(refusal[1], b"{}", refusal[2])
        return self.answer()

    do_HEAD = do_GET

    def send_file(self, file, has_ranges=True, headers=()):
        size = file.stat().st_size
        wanted = has_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        span = range(int(wanted[1]), int(wanted[2] or size - 1) + 1) if wanted else range(size)
        about = {"Content-Length": len(span)}
        if wanted:
            about["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
        self.reply(206 if wanted else 200, b"", about | dict(headers))
        if self.command != "HEAD":
            with open(file, "rb") as content:
                content.seek(span.start)
                self.send_content(content, file.name, span, size)

    def send_content(self, content, name, span, size):
        server = self.server
        is_download = not self.headers["Range"] or len(span) > MOST_READ_BY_A_PLAN
        server.downloaded += [name] * is_download
        is_corrupt = is_download and server.corrupt.get(name, 0) > 0
        if is_corrupt:
            server.corrupt[name] -= 1
        position = span.start
        while chunk := content.read(min(2**16, span.stop - position)):
            if is_download and server.hold_at is not None and server.bytes_sent >= server.hold_at:
                server.is_holding.set()
                self.rfile.read()
                return
            if is_corrupt and position <= size // 2 < position + len(chunk):
                chunk = bytes(len(chunk))
            self.send(chunk)
            position += len(chunk)
            if is_download and server.cut_after and position - span.start >= server.cut_after:
                return
            if is_download and server.pause:
                time.sleep(server.pause)

    def reply_json(self, status, document, headers=()):
        self.reply(
            status, json.dumps(document).encode(), {"Content-Type": "application/json", **dict(headers)}
        )

    def reply(self, status, body, headers=()):
        """A header whose value is None is left out."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.send(body * (self.command != "HEAD"))

    def send(self, data):
        with self.server.counting:
            self.server.bytes_sent += len(data)
        self.wfile.write(data)


class FileHost(Loopback):
    """The storage that a hub redirects to for a large file. The address is signed, and needs no token."""

    SIGNATURE = "signature-of-one-download"

    def __init__(self):
        super().__init__(FileHostHandler)
        self.files = []

    def address_of(self, file):
        with self.counting:
            self.files.append(file)
            return f"{self.url}/{len(self.files) - 1}?auth_key={self.SIGNATURE}"


class FileHostHandler(LoopbackHandler):
    def answer(self):
        number, _, signature = self.path[1:].partition("?auth_key=")
        if signature != self.server.SIGNATURE:
            return self.reply(403, b"")
        return self.send_file(self.server.files[int(number)])
