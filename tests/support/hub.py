"""A Hub on loopback, for what the real one cannot be made to do: be gated, slow or faulty, or go away."""

import hashlib
import json
import re
import threading
import time
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

COMMIT = "c" * 40
MOST_READ_BY_A_PLAN = 2**20


class FakeHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.tokens, self.downloaded = {}, {}, []
        self.tags, self.searches, self.search_fault = {}, 0, None
        self.bytes_sent, self.has_ranges, self.pause = 0, True, 0
        self.refusals = []  # (words in the path, status, headers): each is used once
        self.corrupt = {}  # a file's name: how many more times it is sent with zeroes in its middle
        self.cut_after, self.hold_at, self.listing_delay = None, None, 0  # bytes, bytes, seconds
        self.is_holding, self.counting = threading.Event(), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "",
        }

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


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        for refusal in self.server.refusals:
            if refusal[0] in path:
                self.server.refusals.remove(refusal)
                return self.reply(refusal[1], b"{}", refusal[2])
        if path == "/api/models":
            return self.search(parse_qs(query, strict_parsing=True))
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path
        )
        repo, action, revision, name = found.groups() if found else [None] * 4
        if repo not in self.server.repos:
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        folder = self.server.repos[repo]
        if action == "tree":
            files = [file for file in folder.rglob("*") if file.is_file()]
            listing = [{"type": "file", "path": str(f.relative_to(folder)), **describe(f)} for f in files]
            time.sleep(self.server.listing_delay)
            return self.reply(200, json.dumps(listing).encode())
        if action != "resolve":
            return self.reply(200, json.dumps({"id": repo, "sha": COMMIT}).encode())
        if (
            repo in self.server.tokens
            and self.headers["Authorization"] != f"Bearer {self.server.tokens[repo]}"
        ):
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        return self.send_file(folder / name)

    do_HEAD = do_GET

    def search(self, query):
        """As HfApi.list_models asks: every `filter` is a tag that a model must have."""
        hub = self.server
        hub.searches += 1
        if hub.search_fault == "hangs":
            return self.rfile.read()
        if hub.search_fault == "absent" or set(query) - {"filter", "author", "sort", "limit"}:
            return self.reply(400, b"{}")
        found = [
            {"id": repo, "tags": tags, "downloads": 1}
            for repo, tags in hub.tags.items()
            if set(query["filter"]) <= set(tags)
            and repo.split("/")[0] in query.get("author", repo.split("/"))
        ]
        return self.reply(200, json.dumps(found[: int(query["limit"][0])]).encode())

    def send_file(self, file):
        size = file.stat().st_size
        wanted = self.server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(wanted[1]), int(wanted[2] or size - 1) + 1) if wanted else (0, size)
        self.reply(
            206 if wanted else 200,
            b"",
            {"X-Repo-Commit": COMMIT, "Content-Length": end - start},
        )
        if self.command == "HEAD":
            return
        hub, is_download = self.server, not self.headers["Range"] or end - start > MOST_READ_BY_A_PLAN
        hub.downloaded += [file.name] * is_download
        is_corrupt = is_download and hub.corrupt.get(file.name, 0) > 0
        if is_corrupt:
            hub.corrupt[file.name] -= 1
        with open(file, "rb") as content:
            content.seek(start)
            while chunk := content.read(min(2**16, end - content.tell())):
                if is_download and hub.hold_at is not None and hub.bytes_sent >= hub.hold_at:
                    hub.is_holding.set()
                    self.rfile.read()
                    return
                if is_corrupt and content.tell() - len(chunk) <= size // 2 < content.tell():
                    chunk = bytes(len(chunk))
                self.send(chunk)
                if is_download and hub.cut_after and content.tell() - start >= hub.cut_after:
                    return
                time.sleep(hub.pause * is_download)

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.send(body * (self.command != "HEAD"))

    def send(self, data):
        with self.server.counting:
            self.server.bytes_sent += len(data)
        self.wfile.write(data)


def describe(file):
    """As the Hub does: weights are in LFS, with a SHA-256, and other files have git's object id."""
    status = file.stat()
    return _describe(file, status.st_size, status.st_mtime_ns)


@cache
def _describe(file, size, _):
    if file.suffix not in (".safetensors", ".bin", ".gguf"):
        return {"size": size, "oid": hashlib.sha1(b"blob %d\0" % size + file.read_bytes()).hexdigest()}
    is_hollow = size > 2**26 and file.stat().st_blocks < size // 1024  # It is planned, and never fetched.
    checksum = hashlib.sha256(bytes(file) if is_hollow else file.read_bytes()).hexdigest()
    return {"size": size, "oid": checksum[:40], "lfs": {"oid": checksum, "size": size, "pointerSize": 134}}
