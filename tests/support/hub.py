"""A Hub on loopback, for what the real one cannot be made to do: be gated, slow or faulty, or go away."""

import hashlib
import re
import time
from functools import cache
from urllib.parse import parse_qs, unquote

from support.loopback import Loopback, LoopbackHandler

COMMIT = "c" * 40


class FakeHub(Loopback):
    def __init__(self, cache):
        super().__init__(Handler)
        self.repos, self.tokens = {}, {}
        self.commit = COMMIT
        self.tags, self.searches, self.search_fault = {}, 0, None
        self.has_ranges = True
        self.listing_delay = 0  # seconds
        # The faults of mirrors.
        self.page_size = 1000
        self.next_page_at = self.url  # the host in the link to a listing's next page
        self.file_host = None  # a FileHost that weights are redirected to
        self.redirects_to = None  # the URL of a hub that every request for a file is sent on to
        self.states_length = True
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "",
        }


class Handler(LoopbackHandler):
    def answer(self):
        hub = self.server
        path, _, query = self.path.partition("?")
        if path == "/api/models":
            return self.search(parse_qs(query, strict_parsing=True))
        found = re.fullmatch(
            r"(?:/api/models)?/((?:[^/]+/)??[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path
        )
        repo, action, revision, name = found.groups() if found else [None] * 4
        if repo not in hub.repos:
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", hub.commit):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        folder = hub.repos[repo]
        if action == "tree":
            return self.list_files(folder, path, int(parse_qs(query).get("cursor", [0])[0]))
        if action != "resolve":
            return self.reply_json(200, {"id": repo, "sha": hub.commit})
        if hub.redirects_to:
            return self.reply(308, b"", {"Location": hub.redirects_to + self.path})
        if repo in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[repo]}":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        file = folder / unquote(name)
        if hub.file_host and "lfs" in describe(file):
            return self.reply(302, b"", {"Location": hub.file_host.address_of(file)})
        headers = {
            "X-Repo-Commit": hub.commit,
            "ETag": f'"{describe(file).get("lfs", describe(file))["oid"]}"',
        }
        if not hub.states_length:
            headers["Content-Length"] = None
        return self.send_file(file, hub.has_ranges, headers)

    def list_files(self, folder, path, cursor):
        hub = self.server
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        end = cursor + hub.page_size
        page = [
            {"type": "file", "path": str(f.relative_to(folder)), **describe(f)} for f in files[cursor:end]
        ]
        link = f'<{hub.next_page_at}{path}?recursive=true&cursor={end}>; rel="next"'
        time.sleep(hub.listing_delay)
        return self.reply_json(200, page, {"Link": link if files[end:] else None})

    def search(self, query):
        """As HfApi.list_models asks: every `filter` is a tag that a model must have."""
        hub = self.server
        hub.searches += 1
        if hub.search_fault == "hangs":
            return self.rfile.read()
        if hub.search_fault == "absent" or set(query) - {"filter", "author", "search", "sort", "limit"}:
            return self.reply(400, b"{}")
        if "search" in query:
            words = query["search"][0].split()
            found = [{"id": repo} for repo in hub.repos if all(word in repo.lower() for word in words)]
            return self.reply_json(200, found)
        found = [
            {"id": repo, "tags": tags, "downloads": 1}
            for repo, tags in hub.tags.items()
            if set(query["filter"]) <= set(tags)
            and repo.lower().split("/")[0] in [name.lower() for name in query.get("author", repo.split("/"))]
        ]
        return self.reply_json(200, found[: int(query["limit"][0])])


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
