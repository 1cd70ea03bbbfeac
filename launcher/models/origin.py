"""Where a model's files come from, in terms that hold for every store."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class RemoteFile:
    """A file as a remote store lists it."""

    size: int
    checksum: str = ""  # Without an algorithm, it only tells this version of the file from the others.
    algorithm: Literal["sha256", "md5", "git-blob"] | None = None
    is_large: bool = False  # Large files are verified before every use. People edit small ones on purpose.
    etag: str = ""  # for conditional requests

    def new_hash(self) -> "hashlib._Hash":
        """A hash whose hex digest is `checksum`, once it has been given the file's bytes."""
        assert self.algorithm is not None
        if self.algorithm == "git-blob":
            return hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        return hashlib.new(self.algorithm, usedforsecurity=False)


@dataclass(frozen=True)
class Snapshot:
    """One revision of a model in a remote store."""

    store: str  # its key in stores/table.py
    name: str  # the model's name in that store
    address: str  # names the model as MODEL, on any machine
    branch: str  # the branch, tag or revision that was asked for
    revision: str  # what `branch` stood for; its files never change
    files: Mapping[str, RemoteFile]


@dataclass(frozen=True)
class Origin:
    """Where the model's files are, or will be once they are downloaded."""

    reference: str  # as the user wrote it
    name: str
    folder: Path
    files: Mapping[str, str]  # the name that engines look for, to the name in the folder
    identity: str  # changes when any of those files does
    with_byte_order_mark: tuple[str, ...] = ()
    # Settings that the store keeps beside the model, and that are not applied: where they are, and which.
    unused_settings: Mapping[str, str] = field(default_factory=dict)
    snapshot: Snapshot | None = None  # None if the files are read in place
    missing: tuple[str, ...] = ()  # still to be downloaded
    damaged: tuple[str, ...] = ()  # in the cache, so the plan read the store's own
    download_bytes: int = 0

    @property
    def revision(self) -> str | None:
        return self.snapshot.revision if self.snapshot else None

    @property
    def location(self) -> str:
        """The address of a remote model, or the folder of a local one."""
        return self.snapshot.address if self.snapshot else str(self.folder)


def owner_of(name: str) -> str:
    """The publisher of a model whose name is OWNER/MODEL."""
    return name.partition("/")[0]


def is_published_by(name: str, publishers: Iterable[str]) -> bool:
    """The hubs do not tell names apart by their letter case."""
    return owner_of(name).lower() in map(str.lower, publishers)
