"""The saved conversations of all models, within one bound. The oldest are dropped first."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.backend.swapping import state_folder_bound, state_memory_bound
from launcher.config import Settings
from launcher.files import free_space
from launcher.hardware import host
from launcher.planning.fit.shares import HOST, Amounts
from launcher.server.ledger import MemoryLedger
from launcher.server.state.storage import FolderStorage, Label, MemoryStorage, Saved, Storage
from launcher.units import GIB

DISK_MARGIN = GIB


class StateStore:
    """Shared by the threads of all models."""

    def __init__(self, storage: Storage, bound: int, free_bytes: Callable[[], int]) -> None:
        """`free_bytes` is how much more of the memory, or of the disk, may be taken now."""
        self.storage = storage
        self._bound = bound
        self._free_bytes = free_bytes
        self._lock = threading.Lock()
        self._reserved: dict[Path, int] = {}  # for the files that are being written
        self._borrowed: set[Saved] = set()  # An engine is reading these.
        self._awaited: set[str] = set()  # the owners that are about to load

    def held(self) -> Amounts:
        """Only a store in memory is entered in the ledger."""
        with self._lock:
            return Counter({HOST: self._size()})

    def give_up(self, missing: Amounts) -> Amounts:
        """Free main memory for a model that needs it. The models that are loading lose theirs last."""
        with self._lock:
            before = self._size()
            droppable = sorted(self._droppable(), key=lambda saved: saved.label.owner in self._awaited)
            self._drop(droppable, missing[HOST])
            return Counter({HOST: before - self._size()})

    @contextmanager
    def awaiting(self, owner: str) -> Iterator[None]:
        """While a model loads, those that leave for it do not push its conversations out."""
        self._awaited.add(owner)
        try:
            yield
        finally:
            self._awaited.discard(owner)

    @contextmanager
    def borrowing(self, owner: str, key: str) -> Iterator[list[Saved]]:
        """The files that an engine can restore, the newest first. They stay until the way out."""
        with self._lock:
            own = [saved for saved in self._droppable() if saved.label.owner == owner]
            borrowed = [saved for saved in reversed(own) if saved.label.key == key]
            self._borrowed.update(borrowed)
        try:
            yield borrowed
        finally:
            with self._lock:
                self._borrowed.difference_update(borrowed)

    def forget(self, should_go: Callable[[Saved], bool]) -> None:
        with self._lock:
            self._drop(filter(should_go, self._droppable()), math.inf)

    @contextmanager
    def new_file(self) -> Iterator[Path]:
        """A file for an engine to write. `reserve` must keep up with its size."""
        with self.storage.new_file() as file:
            try:
                yield file
            finally:
                with self._lock:
                    self._reserved.pop(file, None)

    def reserve(self, file: Path, size: int, label: Label) -> bool:
        """Make room for a new file to have this size. False if dropping older ones would not be enough."""
        growth = size - self._reserved.get(file, 0)
        if growth <= 0:
            return True
        free = self._free_bytes()  # Outside the lock, since the ledger asks what we hold.
        with self._lock:
            missing = growth - min(free, self._bound - self._size())
            older = [saved for saved in self._droppable() if saved.label.used_at < label.used_at]
            older = [saved for saved in older if saved.label.owner not in self._awaited]
            if sum(saved.size for saved in older) < missing:
                return False
            self._drop(older, missing)
            self._reserved[file] = size
        return True

    def keep(self, file: Path, label: Label) -> None:
        self.storage.keep(file, label)

    def trim(self) -> None:
        """Drop what is beyond the bound, which may be lower than that of an earlier server."""
        with self._lock:
            self._drop(self._droppable(), self._size() - self._bound)

    def _size(self) -> int:
        return sum(saved.size for saved in self.storage.listed()) + sum(self._reserved.values())

    def _droppable(self) -> list[Saved]:
        """The oldest first."""
        unused = [saved for saved in self.storage.listed() if saved not in self._borrowed]
        return sorted(unused, key=lambda saved: saved.label.used_at)

    def _drop(self, candidates: Iterable[Saved], missing: float) -> None:
        for saved in candidates:
            if missing <= 0:
                return
            self.storage.drop(saved)
            missing -= saved.size


def open_store(settings: Settings, ledger: MemoryLedger) -> StateStore:
    """The store of a server: in --state-folder, or else in the main memory that its models leave."""
    if folder := settings.state_folder:
        bound = state_folder_bound(settings)
        store = StateStore(FolderStorage(folder), bound, lambda: free_space(folder) - DISK_MARGIN)
        store.trim()
        return store
    total, _ = host.memory(Path("/"))
    store = StateStore(MemoryStorage(), state_memory_bound(settings, total), lambda: ledger.unclaimed()[HOST])
    ledger.add_spare(store)
    return store
