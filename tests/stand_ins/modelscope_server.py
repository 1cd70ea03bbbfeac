"""ModelScope on loopback, with its quirks. tests/stores/test_modelscope.py runs its own client against this."""

import hashlib
import re
from functools import cache
from urllib.parse import parse_qsl

from support.loopback import FileHost, Loopback, LoopbackHandler

LONGEST_LISTING = 3000
LFS_ENDINGS = (".safetensors", ".bin", ".gguf")


class ModelScope(Loopback):
    def __init__(self, folder):
        super().__init__(Handler)
        self.repos = {}  # the folder of each model's master branch
        self.tags = {}  # the folder of each (model, tag)
        self.tokens = {}  # of the private models
        self.storage = FileHost()
        self.env = {
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_CACHE": str(folder / "cache"),
            "MODELSCOPE_HOME": str(folder / "settings"),
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # Its client would ask which cloud region it is in.
        }

    def __enter__(self):
        self.storage.__enter__()
        return super().__enter__()

    def go_away(self):
        self.storage.go_away()
        super().go_away()


class Handler(LoopbackHandler):
    def answer(self):
        hub = self.server
        path, _, text = self.path.partition("?")
        query = dict(parse_qsl(text))
        if path == "/openapi/v1/models":
            return self.search(query)
        found = re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)(/revisions|/repo|/repo/files)?", path)
        if not found or found[1] not in hub.repos:
            return self.refuse(404, "The model does not exist.")
        name, route = found.groups()
        # The older routes read only the cookie.
        if name in hub.tokens and f"m_session_id={hub.tokens[name]}" not in (self.headers["Cookie"] or ""):
            return self.refuse(403, "Access denied.")
        tags = {tag: folder for (model, tag), folder in hub.tags.items() if model == name}
        if not route:
            return self.succeed({"Path": name.partition("/")[0], "Name": name.partition("/")[2]})
        if route == "/revisions":
            listed = {"Branches": ["master"], "Tags": tags}
            revisions = {
                kind: [{"Revision": each, "CreatedAt": 1} for each in listed[kind]] for kind in listed
            }
            return self.succeed({"RevisionMap": revisions})
        folder = {"master": hub.repos[name], **tags}.get(query.get("Revision"))
        if not folder:
            return self.refuse(200, "The revision does not exist.")  # Only the envelope says so.
        if route == "/repo/files":
            root = folder / query.get("Root", "")
            entries = sorted(root.rglob("*") if query.get("Recursive") == "True" else root.iterdir())
            return self.succeed({"Files": [describe(each, folder) for each in entries[:LONGEST_LISTING]]})
        file = folder / query["FilePath"]
        if not file.is_file():
            return self.refuse(404, "The file does not exist.")
        headers = {"X-Linked-ETag": sha256(file) if self.command == "HEAD" else None}
        if file.suffix in LFS_ENDINGS:
            return self.reply(302, b"", {"Location": hub.storage.address_of(file), **headers})
        return self.send_file(file, has_ranges=False, headers=headers)

    def search(self, query):
        found = [
            {"id": name, "downloads": 1}
            for name in self.server.repos
            if query.get("search", "").lower() in name.lower()
            and query.get("owner") in (None, name.partition("/")[0])
        ]
        page = {"models": found[: int(query["page_size"])], "total_count": len(found)}
        return self.reply_json(200, {"success": True, "request_id": "1", "data": page})

    def succeed(self, data):
        self.reply_json(
            200, {"Code": 200, "Success": True, "Message": "success", "RequestId": "1", "Data": data}
        )

    def refuse(self, status, message):
        self.reply_json(status, {"Code": 10010205001, "Success": False, "Message": message, "RequestId": "1"})


def describe(entry, folder):
    path = entry.relative_to(folder).as_posix()
    described = {"Path": path, "Name": entry.name, "CommittedDate": 1}
    described["Revision"] = hashlib.sha1(path.encode()).hexdigest()  # It differs from file to file.
    if entry.is_dir():
        return described | {"Type": "tree", "Size": 0, "Sha256": ""}
    is_lfs = entry.suffix in LFS_ENDINGS
    return described | {
        "Type": "blob",
        "Size": entry.stat().st_size,
        "Sha256": sha256(entry),
        "IsLFS": is_lfs,
    }


def sha256(file):
    status = file.stat()
    return _sha256(file, status.st_size, status.st_mtime_ns)


@cache
def _sha256(file, size, _):
    is_hollow = size > 2**26 and file.stat().st_blocks < size // 1024  # It is planned, and never fetched.
    return hashlib.sha256(bytes(file) if is_hollow else file.read_bytes()).hexdigest()
