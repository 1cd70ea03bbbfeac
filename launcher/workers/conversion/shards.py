"""Writes tensors as safetensors shards, holding one shard's worth at a time."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from . import SHARD_BYTES
from .layout import NotUnderstood


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, Any] = {}
        self._pending_bytes = 0
        self._storages: set[int] = set()
        self._shard_of: dict[str, int] = {}
        self._total_bytes = 0
        self._shards: list[Path] = []
        self._disk = ThreadPoolExecutor(1)
        self._syncing = self._disk.submit(lambda: None)

    def add(self, name: str, tensor: Any) -> None:
        if name in self._shard_of:
            raise NotUnderstood(f"{name} is in more than one file.")
        length = tensor.numel() * tensor.element_size()
        if self._pending and self._pending_bytes + length > SHARD_BYTES:
            self._flush()
        # safetensors refuses tensors that share memory, which tied weights and views do.
        tensor = tensor.detach().contiguous()
        if tensor.untyped_storage().data_ptr() in self._storages:
            tensor = tensor.clone()
        self._storages.add(tensor.untyped_storage().data_ptr())
        self._pending[name] = tensor
        self._shard_of[name] = len(self._shards)
        self._pending_bytes += length
        self._total_bytes += length

    def close(self) -> None:
        self._flush()
        self._syncing.result()
        count = len(self._shards)
        names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        for shard, name in zip(self._shards, names if count > 1 else ["model.safetensors"], strict=True):
            shard.rename(self._folder / name)
        if count > 1:
            weight_map = {tensor: names[shard] for tensor, shard in self._shard_of.items()}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _flush(self) -> None:
        path = self._folder / f"{len(self._shards)}.part"
        save_file(self._pending, path, metadata={"format": "pt"})
        path.chmod(0o644)
        self._shards.append(path)
        self._pending.clear()
        self._storages.clear()
        self._pending_bytes = 0
        # One shard goes to the disk while the next is made, and unwritten pages never pile up.
        self._syncing.result()
        self._syncing = self._disk.submit(_sync, path)


def _sync(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
