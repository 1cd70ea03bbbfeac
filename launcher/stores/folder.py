"""Models that are named by a path: a folder, a GGUF file, or FOLDER:TAG for one of a folder's GGUF files."""

import os
from collections.abc import Callable
from pathlib import Path

from launcher.errors import StokerError
from launcher.models.model_files import ModelFiles, starts_as_gguf
from launcher.stores.model_store import ModelStore, Reference, T


class FolderStore(ModelStore):
    name = "folder"

    def resolve(self, text: str, revision: str | None) -> Reference | None:
        path = Path(os.path.expanduser(text))
        if not os.path.exists(path):
            folder, _, tag = str(path).rpartition(":")
            has_tag = tag and "://" not in text and os.path.isdir(folder)
            return Reference(self, text, folder, variant=tag) if has_tag else None
        if path.is_dir():
            return Reference(self, text, str(path))
        if path.suffix.lower() == ".gguf" or starts_as_gguf(path):
            return Reference(self, text, str(path.parent), variant=path.name)
        raise StokerError("model-not-found", f"{text} is a file.", f"Give the model's folder: {path.parent}")

    def read(self, reference: Reference, reader: Callable[[ModelFiles], T], home: Path, offline: bool) -> T:
        return reader(ModelFiles.from_folder(reference.text, Path(reference.name)))

    def location(self, reference: Reference, home: Path) -> Path:
        named = Path(reference.name, reference.variant or "")
        return named if named.exists() else Path(reference.name)  # The variant may be a tag.
