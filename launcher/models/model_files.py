"""Reads a model's files. This class reads a folder; a store subclasses it for files that lie elsewhere."""

import json
import os
from collections.abc import Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any, BinaryIO

from launcher.errors import StokerError
from launcher.files import BYTE_ORDER_MARKS, decode, digest
from launcher.models.origin import Origin
from launcher.models.presets import Presets
from launcher.units import KIB, MIB, size

CONFIG_LIMIT = 16 * MIB
HEADER_LIMIT = 100 * MIB  # as in the safetensors format; also for indexes of shards and pickles
LFS_POINTER = b"version https://git-lfs"


def starts_as_gguf(path: Path) -> bool:
    if not path.is_file():  # Reading a pipe would wait for ever.
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def identity_of(folder: Path, names: Iterable[str]) -> str:
    """A digest that changes when any of these files does."""
    stats = {name: (folder / name).stat() for name in names}
    stamps = {name: (stat.st_size, stat.st_mtime_ns, stat.st_ino) for name, stat in stats.items()}
    return digest(folder.resolve(), stamps)


class ModelFiles:
    is_local = True

    def __init__(self, reference: str, name: str, folder: Path, sizes: Mapping[str, int]) -> None:
        self.reference = reference
        self.name = name
        self.folder = folder
        self.sizes = sizes
        self.fix_for_damage = f"Get a whole copy of the file into {folder}."

    @classmethod
    def from_folder(cls, reference: str, folder: Path) -> "ModelFiles":
        folder = Path(os.path.abspath(folder))
        sizes = {entry.name: entry.stat().st_size for entry in os.scandir(folder) if entry.is_file()}
        # sentence-transformers gives each module a subfolder. Split GGUF files and drafters often have one.
        has_modules = "modules.json" in map(str.lower, sizes)
        nested = filter(os.path.isfile, folder.glob("*/*" if has_modules else "[!.]*/*.gguf"))
        sizes |= {path.relative_to(folder).as_posix(): path.stat().st_size for path in nested}
        return cls(reference, folder.name or "model", folder, sizes)

    def find(self, name: str) -> str | None:
        """Look a file up in any letter case, and return its real name."""
        if name in self.sizes:
            return name
        return next((actual for actual in self.sizes if actual.lower() == name.lower()), None)

    def without(self, names: Iterable[str]) -> "ModelFiles":
        """The same files, as if these were not there."""
        hidden = set(names)
        others = copy(self)
        others.sizes = {name: length for name, length in self.sizes.items() if name not in hidden}
        return others

    def presets(self) -> Presets:
        """The system prompt, sampling defaults and the like, if the store keeps any beside the files."""
        return Presets()

    def name_of(self, stem: str) -> str:
        """What to call the model in a GGUF file. `stem` is the file's name without its ending."""
        return self.name if stem == "model" else stem

    def is_on_disk(self, name: str) -> bool:
        return True

    def open(self, name: str) -> BinaryIO:
        return open(self.folder / name, "rb")

    def actual_size(self, name: str) -> int:
        """The size of the file itself. A damaged copy in a cache differs from `sizes`."""
        with self.open(name) as file:
            return file.seek(0, os.SEEK_END)

    def start_of(self, name: str) -> bytes:
        with self.open(name) as file:
            start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            fix = f"Run `git lfs install && git lfs pull` in {self.folder}."
            raise StokerError("weights-corrupt", f"{name} is a Git LFS pointer, not the file itself.", fix)
        return start

    def refuse_lfs_pointer(self, name: str) -> None:
        """Check a file that is on the disk. A remote one is not worth the request."""
        if self.is_on_disk(name):
            self.start_of(name)

    def end_of(self, name: str) -> bytes:
        """The last bytes of a file. They show that it is whole, without parsing all of it."""
        with self.open(name) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - KIB))
            return file.read()

    def read_text(self, name: str, limit: int = CONFIG_LIMIT, cause: str = "config-invalid") -> str:
        if self.sizes[name] > limit:
            raise self.damaged(f"{name} is {size(self.sizes[name])}, over the limit of {size(limit)}", cause)
        self.refuse_lfs_pointer(name)
        try:
            with self.open(name) as file:
                return decode(file.read())
        except UnicodeError as error:
            raise self.damaged(f"{name} is not UTF-8 text", cause) from error

    def read_json(
        self, name: str, limit: int = CONFIG_LIMIT, cause: str = "config-invalid"
    ) -> dict[str, Any]:
        """Parse a file that holds a JSON object. An absent file reads as an empty one."""
        if (actual := self.find(name)) is None:
            return {}
        try:
            document = json.loads(self.read_text(actual, limit, cause))
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"{actual} is not valid JSON ({error})", cause) from error
        if not isinstance(document, dict):
            raise self.damaged(f"{actual} does not hold a JSON object", cause)
        return document

    def damaged(self, what: str, cause: str = "weights-corrupt") -> StokerError:
        return StokerError(cause, f"{self.name}: {what}.", self.fix_for_damage)

    def origin(self, files: Mapping[str, str]) -> Origin:
        identity = identity_of(self.folder, files.values())
        marked = self._with_byte_order_mark(files)
        return Origin(self.reference, self.name, self.folder, files, identity, with_byte_order_mark=marked)

    def _with_byte_order_mark(self, names: Iterable[str]) -> tuple[str, ...]:
        texts = {name: self.find(name) for name in names if name.endswith((".json", ".jinja", ".txt"))}
        return tuple(
            name
            for name, actual in texts.items()
            if actual and self.is_on_disk(actual) and self.start_of(actual).startswith(BYTE_ORDER_MARKS)
        )
