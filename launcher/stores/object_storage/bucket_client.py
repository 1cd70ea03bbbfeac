"""Requests to object storage, and what each of obstore's errors means."""

import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import obstore
from obstore import exceptions

from launcher.credentials import redact
from launcher.errors import StokerError, some_of
from launcher.files import digest
from launcher.models.file_selection import SHARD
from launcher.models.origin import RemoteFile, Snapshot
from launcher.stores.blob_cache import holds_weights
from launcher.stores.names import pin
from launcher.stores.object_storage import object_hashes
from launcher.stores.object_storage.bucket import Bucket
from launcher.stores.store_client import RangeReply, StoreClient, StoreUnavailable, first_line, retry_for
from launcher.units import KIB

if TYPE_CHECKING:
    from obstore import ObjectMeta

MOST_SUBFOLDERS = 64  # A folder with more is taken for a collection of models, and they are not listed.
CHUNK = 256 * KIB
STATUS = re.compile(r"status(?: code)?: (\d{3})")
ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")
SYSTEM_MESSAGE = re.compile(r'(?:message|error): "([^"]+)"')


@dataclass
class BucketClient(StoreClient):
    scheme: str
    open_bucket: Callable[[str], Bucket]
    credential_advice: str
    fix_for_outage = "Check the network, HTTPS_PROXY and the endpoint, or give a model's folder."
    _buckets: dict[str, Bucket] = field(default_factory=dict)
    _opening: threading.Lock = field(default_factory=threading.Lock)
    _mismatches: set[tuple[str, str]] = field(default_factory=set)  # a file's path, and the MD5 that it had

    def list_files(self, name: str, branch: str) -> tuple[str, dict[str, RemoteFile]]:
        bucket, folder, file = _split(name)
        with self._translate_errors(name):
            objects, subfolders = self._list(bucket, folder)
            names = {PurePosixPath(each["path"]).name.lower() for each in objects}
            may_have_parts = "modules.json" in names or "config.json" not in names
            if file:
                objects = [each for each in objects if _belongs_to(file, PurePosixPath(each["path"]).name)]
            elif may_have_parts and len(subfolders) <= MOST_SUBFOLDERS:
                # The modules of an embedder, or a GGUF file's shards. Beside a config they are checkpoints.
                objects += [each for subfolder in subfolders for each in self._list(bucket, subfolder)[0]]
        files = {each["path"].removeprefix(folder).lstrip("/"): _describe(each) for each in objects}
        if not files or (file and file not in files):
            raise self._not_found(name)
        if inner := _inner_models(files):
            fix = f"Name one of those in it: {some_of([f'{self.scheme}{name}/{each}' for each in inner])}."
            raise StokerError("model-not-found", f"{self.scheme}{name} is a folder of models.", fix)
        return pin(self.scheme + name, branch, files), files

    @contextmanager
    def read_range(self, snapshot: Snapshot, path: str, span: range | None) -> Iterator[RangeReply]:
        bucket, key = _locate(snapshot, path)
        options: obstore.GetOptions = {}
        if etag := snapshot.files[path].etag:
            options["if_match"] = etag
        if span:
            options["range"] = (span.start, span.stop)
        with self._translate_errors(snapshot.name):
            reply = obstore.get(self._open(bucket).objects, key, options=options)
            yield RangeReply(map(bytes, reply.stream(CHUNK)), is_whole_file=not span)

    def is_intact(self, snapshot: Snapshot, path: str, arrived: Path) -> bool | None:
        headers = self._headers(*_locate(snapshot, path))
        if stated := object_hashes.stated_md5(headers):
            return object_hashes.md5_of(arrived) == stated
        if object_hashes.is_encrypted_with_a_key(headers):
            return None
        matches = object_hashes.matches_etag(arrived, snapshot.files[path].etag)
        if matches is False:
            # No server promises that an ETag is a hash. If the same bytes arrive twice, this one is not.
            mismatch = (path, object_hashes.md5_of(arrived))
            if mismatch in self._mismatches:
                return None
            self._mismatches.add(mismatch)
        return matches

    def _open(self, bucket: str) -> Bucket:
        with self._opening:
            if bucket not in self._buckets:
                self._buckets[bucket] = self.open_bucket(bucket)
            return self._buckets[bucket]

    def _list(self, bucket: str, folder: str) -> tuple[list["ObjectMeta"], list[str]]:
        """A folder's own files, and its subfolders. Some tools mark a folder with an empty object."""
        listing = obstore.list_with_delimiter(self._open(bucket).objects, folder or None)
        subfolders = list(listing["common_prefixes"])
        return [each for each in listing["objects"] if each["path"] not in (folder, *subfolders)], subfolders

    def _headers(self, bucket: str, key: str) -> Mapping[str, str]:
        """An object's headers, which obstore does not give. Empty if they cannot be had."""
        from launcher.stores.http_client import session

        with suppress(Exception):
            if head_url := self._open(bucket).head_url:
                return session().head(head_url(key)).raise_for_status().headers
        return {}

    @contextmanager
    def _translate_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except exceptions.PreconditionError:
            message = f"{self.scheme}{name} has changed since it was planned."
            raise StokerError(
                "download-corrupt", message, "Run this again when its upload has ended."
            ) from None
        except (exceptions.BaseError, ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # It is the disk's.
                raise
            raise self._explain(error, name) from None

    def _explain(self, error: Exception, name: str) -> StokerError:
        """obstore's own text is not passed on: it quotes signed URLs, and replies that repeat the key."""
        text = str(error)
        found = STATUS.search(text)
        status = int(found[1]) if found else 0
        code = ERROR_CODE.search(text)
        answer = f"it answered {status}" + (f" {code[1]}" if code else "")
        bucket = self._buckets.get(_split(name)[0])
        if not bucket:
            message = f"The credentials or the endpoint for {self.title} cannot be used."
            return StokerError("usage", message, self.credential_advice)
        if "incorrectly configured region" in text or (code and code[1] == "AuthorizationHeaderMalformed"):
            message = f"The bucket of {self.scheme}{name} is in another region."
            return StokerError("model-not-found", message, "Set AWS_REGION to the bucket's region.")
        if status in (400, 401, 403) or "credential" in text.lower().partition("\n")[0]:
            who = "without credentials" if bucket.is_anonymous else "with the credentials that were found"
            message = f"{self.scheme}{name} cannot be read {who}" + (f" ({answer})." if status else ".")
            return StokerError("model-gated", message, self.credential_advice)
        if status == 404 or isinstance(error, FileNotFoundError):
            return self._not_found(name)
        if status:
            return StoreUnavailable(self, answer, retry_for(status))
        if "unsupported scheme socks" in text:
            fix = "Set HTTPS_PROXY to an http:// proxy, or add the server to NO_PROXY."
            return StoreUnavailable(self, "its library cannot use a SOCKS proxy", "never", fix=fix)
        reasons = SYSTEM_MESSAGE.findall(text) or [first_line(error).rpartition(" - ")[2]]
        return StoreUnavailable(self, reasons[-1], "in a download" if "Connect" in text else "always")

    def _not_found(self, name: str) -> StokerError:
        message = (
            f"{self.title} at {redact(self.endpoint)} has no folder or GGUF file at {self.scheme}{name}."
        )
        fix = "Check the spelling. Give the folder that holds config.json, or a GGUF file."
        bucket = self._buckets.get(_split(name)[0])
        if bucket and bucket.is_anonymous:
            fix += f" If it is private: {self.credential_advice}"
        return StokerError("model-not-found", message, fix)


def _split(name: str) -> tuple[str, str, str]:
    """A model's bucket, its folder, and its GGUF file if it is named by one."""
    bucket, _, path = name.partition("/")
    if path.lower().endswith(".gguf"):
        return bucket, *os.path.split(path)
    return bucket, path, ""


def _locate(snapshot: Snapshot, path: str) -> tuple[str, str]:
    bucket, folder, _ = _split(snapshot.name)
    return bucket, os.path.join(folder, path)


def _belongs_to(gguf: str, name: str) -> bool:
    """Whether a file is this GGUF file, another of its shards, or a projector that it may need."""
    ours = SHARD.fullmatch(gguf)
    other = SHARD.fullmatch(name)
    return name == gguf or bool(
        "mmproj" in name.lower() or (ours and other and ours["stem"] == other["stem"])
    )


def _inner_models(paths: Collection[str]) -> list[str]:
    """The subfolders that hold a model, if the folder itself is none."""
    has_own = any("/" not in path and (holds_weights(path) or path == "modules.json") for path in paths)
    if has_own or "config.json" in paths or any(path.lower().endswith(".gguf") for path in paths):
        return []
    return sorted(os.path.dirname(path) for path in paths if path.endswith("/config.json"))


def _describe(meta: "ObjectMeta") -> RemoteFile:
    etag = (meta["e_tag"] or "").strip('"')
    version = digest(meta["path"], meta["size"], etag or meta["last_modified"])
    return RemoteFile(meta["size"], version, None, holds_weights(meta["path"]), etag and f'"{etag}"')
