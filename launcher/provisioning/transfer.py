"""The child process that downloads files. It may be killed at any moment, and then resumes.

The stores' own libraries are not used for this: the Hub's neither resumes a file nor checks its hash.
"""

import json
import os
import pkgutil
import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from pathlib import Path

from launcher.errors import StokerError, during
from launcher.models.origin import RemoteFile, Snapshot
from launcher.process.kept import python_module
from launcher.provisioning.checksums import hash_files
from launcher.stores.download_cache import PART_BYTES, PART_PROGRESS, DownloadCache
from launcher.stores.remote_store import RemoteStore
from launcher.stores.store_client import Backoff, RangeReply, StoreClient, StoreUnavailable
from launcher.workers.messages import send

CONNECTIONS = 8
ATTEMPTS = 3  # for a file that arrives with the wrong hash
LONGEST_ASKED_PAUSE = 900


class Transfer:
    """The download of one file, in parts that several connections fetch at once."""

    def __init__(
        self, client: StoreClient, cache: DownloadCache, snapshot: Snapshot, name: str, patience: float
    ) -> None:
        self._client = client
        self._cache = cache
        self._snapshot = snapshot
        self._name = name
        self._patience = patience
        self._file = snapshot.files[name]
        self._partial = cache.partial(snapshot, name)
        self._destination = cache.content(snapshot, name)
        every_byte = range(self._file.size)
        self._parts = [every_byte[start : start + PART_BYTES] for start in every_byte[::PART_BYTES]]
        self._received = self._partial.received_parts()
        self._whole_file = threading.Lock()

    @property
    def received_bytes(self) -> int:
        return sum(self._received)

    def complete(self, connections: ThreadPoolExecutor) -> None:
        path = self._partial.path
        for attempt in range(ATTEMPTS):
            if attempt:
                send(warning=f"{self._name} arrived damaged. Fetching it again.")
            if attempt or len(self._received) != len(self._parts) or not path.exists():
                self._start_over()
            list(connections.map(self._fetch_part, range(len(self._parts))))
            if self._has_its_checksum():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
                self._cache.note_arrival(self._snapshot, self._name, path)
                path.replace(self._destination)
                return self._partial.discard()
        self._partial.discard()
        what = f"{self._name} of {self._snapshot.name}"
        message = f"{what} arrived {ATTEMPTS} times, never with {self._client.title}'s hash."
        raise StokerError("download-corrupt", message)

    def _start_over(self) -> None:
        self._received = [0] * len(self._parts)
        self._partial.progress_path.write_bytes(PART_PROGRESS.pack(0) * len(self._parts))
        self._partial.path.write_bytes(b"")

    def _has_its_checksum(self) -> bool:
        path = self._partial.path
        if self._file.algorithm:
            return hash_files({path: self._file.new_hash()})[path] == self._file.checksum
        is_intact = self._client.is_intact(self._snapshot, self._name, path)
        if is_intact is None and self._file.is_large:
            lack = f"{self._client.capital_title} has no usable hash of {self._name}"
            send(warning=f"{lack}, so only its size and version are checked.")
        return is_intact is not False

    def _rest(self, number: int) -> range:
        """The bytes of a part that have not arrived."""
        return self._parts[number][self._received[number] :]

    def _fetch_part(self, number: int) -> None:
        backoff = Backoff(_pause, ("always", "in a download"), self._patience, LONGEST_ASKED_PAUSE)
        while rest := self._rest(number):
            try:
                self._request(number, rest)
            except StoreUnavailable as error:
                if self._rest(number) != rest:
                    backoff.reset()
                backoff.after(error)

    def _request(self, number: int, rest: range) -> None:
        span = rest if len(rest) < self._file.size else None
        with self._client.read_range(self._snapshot, self._name, span) as reply:
            if not reply.is_whole_file:
                self._write(reply, rest)
            else:
                with self._whole_file:  # It brings every part, so one connection is enough.
                    if self._rest(number):
                        self._write(reply, range(self._file.size))
        if self._rest(number):
            raise StoreUnavailable(self._client, "it sent less than the size that it lists", "in a download")

    def _write(self, reply: RangeReply, span: range) -> None:
        """Write the bytes first, and then their count, so that after a kill the count is never ahead."""
        partial = self._partial
        with open(partial.path, "r+b") as file, open(partial.progress_path, "r+b", buffering=0) as progress:
            start = file.seek(span.start)
            for chunk in reply.chunks:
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
    """Sleep, and keep sending messages, which tell the launcher that this is a wait and not a stall."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        send(detail=f"again in {left:.0f} s: {why}")
        time.sleep(min(left, 0.5))
    send(detail="")


@during("download")
def _fetch_all(transfers: list[Transfer]) -> None:
    files = ThreadPoolExecutor(CONNECTIONS)
    connections = ThreadPoolExecutor(CONNECTIONS)
    reported = sum(transfer.received_bytes for transfer in transfers)
    running = {files.submit(transfer.complete, connections) for transfer in transfers}
    while running:
        finished, running = wait(running, 0.2, FIRST_EXCEPTION)
        for future in finished:
            future.result()
        if (received := sum(transfer.received_bytes for transfer in transfers)) != reported:
            send(advance=received - reported)
            reported = received


def transfer_command(store: RemoteStore, snapshot: Snapshot, home: Path, patience: float) -> list[str]:
    """The command that downloads all the snapshot's files. It retries failures for `patience` seconds."""
    store_class = f"{type(store).__module__}:{type(store).__name__}"
    head = json.dumps(asdict(replace(snapshot, files={})))
    # An argument for each file, because the length of one argument is limited.
    files = [json.dumps([name, asdict(file)]) for name, file in snapshot.files.items()]
    return [*python_module(__name__), store_class, str(home), str(patience), head, *files]


def main(store_class: str, home: str, patience: str, head: str, *listed: str) -> None:
    store: RemoteStore = pkgutil.resolve_name(store_class)()
    files = {name: RemoteFile(**fields) for name, fields in map(json.loads, listed)}
    snapshot = replace(Snapshot(**json.loads(head)), files=files)
    cache = store.cache(Path(home))
    try:
        client = store.connect()
        _fetch_all([Transfer(client, cache, snapshot, name, float(patience)) for name in files])
    except StokerError as failure:
        send(error=failure.to_json()["error"] | {"phase": "download"})
        os._exit(1)  # Without waiting for the other files.


if __name__ == "__main__":
    main(*sys.argv[1:])
