"""A Hub on loopback, for what the real one cannot be made to do: be gated, be slow, or go away."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

COMMIT = "c" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.tokens, self.downloaded = {}, {}, []
        self.tags, self.searches, self.search_fault = {}, 0, None
        self.bytes_sent, self.has_ranges, self.pause = 0, True, 0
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
            listing = [
                {"type": "file", "path": str(f.relative_to(folder)), "size": f.stat().st_size, "oid": etag(f)}
                for f in files
            ]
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
            {"ETag": etag(file), "X-Repo-Commit": COMMIT, "Content-Length": end - start},
        )
        if self.command == "HEAD":
            return
        is_download = not self.headers["Range"]
        self.server.downloaded += [file.name] * is_download
        with open(file, "rb") as content:
            content.seek(start)
            while chunk := content.read(min(2**16, end - content.tell())):
                self.server.bytes_sent += self.wfile.write(chunk)
                time.sleep(self.server.pause * is_download)

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.bytes_sent += self.wfile.write(body * (self.command != "HEAD"))


def etag(file):
    return hashlib.sha1(str(file).encode()).hexdigest()
