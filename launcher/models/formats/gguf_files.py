"""Tells what each GGUF file of a repository or folder holds, by the start of its header."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePosixPath
from typing import TypeVar

from launcher.errors import StokerError
from launcher.models.file_selection import all_shards, require
from launcher.models.formats.gguf_drafters import drafting_method, holds_only_heads
from launcher.models.formats.gguf_header import ArraySizes, Header, read_header, read_start
from launcher.models.model_files import ModelFiles, starts_as_gguf

THREADS = 16
SAMPLED_PARTS = 2
MOST_TENSORS_IN_A_HEAD = 64
DAMAGE = ("weights-corrupt", "weights-missing")

T = TypeVar("T")


class Role(Enum):
    MODEL = "a model"
    DRAFTER = "a drafter for speculative decoding"
    PROJECTOR = "a projector for images or sound"
    ADAPTER = "a LoRA adapter"
    IMPORTANCE_MATRIX = "an importance matrix"
    CONTROL_VECTOR = "a control vector"
    VOCABULARY = "a vocabulary without weights"


@dataclass(frozen=True)
class GgufFile:
    """One file, or all the parts of a split one."""

    parts: tuple[str, ...]
    size: int
    start: Header  # the keys before the vocabulary, and no tensors
    role: Role

    @property
    def name(self) -> str:
        return self.parts[0]


def gguf_names(source: ModelFiles) -> list[str]:
    """The GGUF files, whatever they hold. A split file is listed by its first part."""
    names = [name for name in source.sizes if name.lower().endswith(".gguf")]
    if not names and source.is_local and not source.find("config.json"):
        readable = (name for name in source.sizes if os.access(source.folder / name, os.R_OK))
        names = [name for name in readable if starts_as_gguf(source.folder / name)]
    names = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    return sorted({all_shards(source, name)[0] for name in names})


class GgufFiles:
    """The GGUF files of one source. Listing them takes one small read of each."""

    def __init__(self, source: ModelFiles, names: Iterable[str]) -> None:
        self.source = source
        self.damaged: dict[str, StokerError] = {}
        self._array_sizes: ArraySizes = {}
        self._files = list(self._read_each(self._identify, names).values())

    def with_role(self, *roles: Role) -> list[GgufFile]:
        return [file for file in self._files if file.role in roles]

    def is_on_disk(self, file: GgufFile) -> bool:
        return all(map(self.source.is_on_disk, file.parts))

    def header(self, *parts: str) -> Header:
        """A whole header. A vocabulary that was read for another file is skipped."""
        return read_header(self.source, *parts, array_sizes=self._array_sizes)

    def first_headers(self, files: Iterable[GgufFile]) -> dict[str, Header]:
        """The header of each file's first two parts, since the first may hold no tensors.

        A damaged file is left out, and noted in `damaged`.
        """
        parts = {file.name: file.parts[:SAMPLED_PARTS] for file in files}
        return self._read_each(lambda name: self.header(*parts[name]), parts)

    def _read_each(self, read: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
        with ThreadPoolExecutor(THREADS) as pool:
            futures = {name: pool.submit(read, name) for name in names}
        results = {}
        for name, future in futures.items():
            try:
                results[name] = future.result()
            except PermissionError:
                self.damaged[name] = self.source.damaged(f"{name} may not be read", "permission-denied")
            except StokerError as error:
                is_cached = not self.source.is_local and self.source.is_on_disk(name)
                # A damaged download is reported at once, so that it is fetched again.
                if error.cause not in DAMAGE or (is_cached and error.cause == "weights-corrupt"):
                    raise
                self.damaged[name] = error
        return results

    def _identify(self, name: str) -> GgufFile:
        parts = tuple(require(self.source, all_shards(self.source, name)).values())
        start, tensor_count = read_start(self.source, parts[0])
        role = _stated_role(start)
        if role is Role.MODEL and len(parts) == 1:
            role = self._role_by_tensors(parts[0], start, tensor_count)
        return GgufFile(parts, sum(self.source.sizes[part] for part in parts), start, role)

    def _role_by_tensors(self, name: str, start: Header, tensor_count: int) -> Role:
        """A file with only a model's prediction heads has that model's keys."""
        if not tensor_count:
            return Role.VOCABULARY
        heads = start.get("nextn_predict_layers")
        has_few_tensors = isinstance(heads, int) and tensor_count <= MOST_TENSORS_IN_A_HEAD * heads
        if has_few_tensors and holds_only_heads(self.header(name)):
            return Role.DRAFTER
        return Role.MODEL


def _stated_role(start: Header) -> Role:
    stated_type = start.metadata.get("general.type")
    if stated_type == "adapter" or "adapter.type" in start.metadata:
        return Role.ADAPTER
    if stated_type == "imatrix" or "imatrix.datasets" in start.metadata:
        return Role.IMPORTANCE_MATRIX
    if stated_type in ("mmproj", "projector") or start.kind == "clip":
        return Role.PROJECTOR
    if start.kind == "controlvector":
        return Role.CONTROL_VECTOR
    return Role.DRAFTER if drafting_method(start) else Role.MODEL
