"""The child process that fetches files from the Hub. It may be killed at any moment, and goes on from there.

The Hub's own client neither resumes a file nor checks its hash. Arguments: the repository, the commit, the
seconds of failures to sit out, and then each file's name, size and blob.
"""

import os
import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from launcher.errors import StokerError, during
from launcher.models.model import HubFile
from launcher.provisioning.checksums import hash_files
from launcher.stores.huggingface.hub_cache import (
    PART_BYTES,
    PART_PROGRESS,
    blob_file,
    discard_parts,
    progress_file,
    received_parts,
)
from launcher.stores.huggingface.hub_requests import ANY_NETWORK_ERROR, Backoff, hub_errors, request_file
from launcher.workers.messages import send

CONNECTIONS = 8
ATTEMPTS = 3  # for a file that arrives with the wrong hash
LONGEST_ASKED_PAUSE = 900


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str
    patience: float


class Transfer:
    """One file, in parts that several connections fetch at once."""

    def __init__(self, repo: Repository, name: str, file: HubFile) -> None:
        self._repo, self._name, self._file = repo, name, file
        self._progress_path = progress_file(repo.name, file.blob)
        self._path = self._progress_path.with_name(file.blob)
        self._parts = [range(at, min(at + PART_BYTES, file.size)) for at in range(0, file.size, PART_BYTES)]
        self._received = received_parts(repo.name, file.blob)
        self._whole_file = threading.Lock()

    @property
    def received_bytes(self) -> int:
        return sum(self._received)

    def complete(self, connections: ThreadPoolExecutor) -> None:
        for attempt in range(ATTEMPTS):
            if attempt:
                send(warning=f"{self._name} arrived damaged. Fetching it again.")
            if attempt or len(self._received) != len(self._parts) or not self._path.exists():
                self._begin()
            list(connections.map(self._fetch_part, range(len(self._parts))))
            if self._matches():
                with open(self._path, "rb") as file:
                    os.fsync(file.fileno())
                self._path.replace(blob_file(self._repo.name, self._file.blob))
                return self._progress_path.unlink()
        discard_parts(self._repo.name, self._file.blob)
        message = f"{self._name} of {self._repo.name} arrived {ATTEMPTS} times, never with the Hub's hash."
        raise StokerError("download-corrupt", message)

    def _begin(self) -> None:
        self._received = [0] * len(self._parts)
        self._progress_path.write_bytes(PART_PROGRESS.pack(0) * len(self._parts))
        self._path.write_bytes(b"")

    def _matches(self) -> bool:
        blob = self._file.blob
        return not self._file.has_hash or hash_files({self._path: self._file.new_hash()})[self._path] == blob

    def _rest(self, number: int) -> range:
        return self._parts[number][self._received[number] :]

    def _fetch_part(self, number: int) -> None:
        backoff = Backoff(self._repo.patience, LONGEST_ASKED_PAUSE, ANY_NETWORK_ERROR, _pause)
        with hub_errors(self._repo.name, self._repo.commit):
            while rest := self._rest(number):
                try:
                    self._request(number, rest)
                except Exception as error:
                    if self._rest(number) != rest:
                        backoff.reset()
                    backoff.after(error)

    def _request(self, number: int, rest: range) -> None:
        part = rest if len(rest) < self._file.size else None
        with request_file(self._repo.name, self._repo.commit, self._name, part) as reply:
            if reply.status_code == 206:
                self._write(reply, rest)
            else:
                with self._whole_file:  # It brings every part, so one connection is enough.
                    if self._rest(number):
                        self._write(reply, range(self._file.size))
        if self._rest(number):
            raise ConnectionError("it sent less than the size that it lists")

    def _write(self, reply: Any, span: range) -> None:
        """The bytes first, then their count: after a kill, the count is never ahead."""
        with open(self._path, "r+b") as file, open(self._progress_path, "r+b", buffering=0) as progress:
            start = file.seek(span.start)
            for chunk in reply.iter_bytes():
                if start == span.stop:
                    break
                end = start + file.write(chunk[: span.stop - start])
                file.flush()
                for number in range(start // PART_BYTES, (end - 1) // PART_BYTES + 1):
                    part = self._parts[number]
                    self._received[number] = max(self._received[number], min(end, part.stop) - part.start)
                    progress.seek(number * PART_PROGRESS.size)
                    progress.write(PART_PROGRESS.pack(self._received[number]))
                start = end


def _pause(why: str, seconds: float) -> None:
    """Each message tells the launcher that this is a wait, not a stall."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        send(detail=f"again in {left:.0f} s: {why}")
        time.sleep(min(left, 0.5))
    send(detail="")


@during("download")
def _fetch_all(transfers: list[Transfer]) -> None:
    files, connections = ThreadPoolExecutor(CONNECTIONS), ThreadPoolExecutor(CONNECTIONS)
    reported = sum(transfer.received_bytes for transfer in transfers)
    running = {files.submit(transfer.complete, connections) for transfer in transfers}
    while running:
        finished, running = wait(running, 0.2, FIRST_EXCEPTION)
        for future in finished:
            future.result()
        if (received := sum(transfer.received_bytes for transfer in transfers)) != reported:
            send(advance=received - reported)
            reported = received


def main(name: str, commit: str, patience: str, *files: str) -> None:
    repo = Repository(name, commit, float(patience))
    listed = zip(files[::3], map(int, files[1::3]), files[2::3], strict=True)
    try:
        _fetch_all([Transfer(repo, file, HubFile(size, blob)) for file, size, blob in listed])
    except StokerError as failure:
        send(error=failure.to_json()["error"] | {"phase": "download"})
        os._exit(1)  # Without waiting for the other files.


if __name__ == "__main__":
    main(*sys.argv[1:])
