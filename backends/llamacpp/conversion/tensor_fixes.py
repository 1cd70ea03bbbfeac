"""Quirks of safetensors checkpoints that upstream's converter stops at."""

import json
from itertools import accumulate, pairwise
from pathlib import Path

from launcher.backend import MIB, Tensor, list_tensors

MASKS = (".attn.bias", ".attn.masked_bias")


def drop_masks(folder: Path) -> None:
    """Remove the causal masks that old GPT-2 checkpoints store. The files are links, so replace them."""
    index = folder / "model.safetensors.index.json"
    for path in folder.glob("*.safetensors"):
        tensors = list_tensors(path)
        if any(tensor.name.endswith(MASKS) for tensor in tensors):
            _rewrite(path, [tensor for tensor in tensors if not tensor.name.endswith(MASKS)])
    if index.exists():
        listed = json.loads(index.read_bytes())["weight_map"]
        kept = {name: file for name, file in listed.items() if not name.endswith(MASKS)}
        index.unlink()
        index.write_text(json.dumps({"weight_map": kept}))


def has_prediction_heads(folder: Path) -> bool:
    tensors = (tensor for path in folder.glob("*.safetensors") for tensor in list_tensors(path))
    return any("mtp" in tensor.name.split(".") for tensor in tensors)


def _rewrite(path: Path, tensors: list[Tensor]) -> None:
    """Replace a safetensors file with one that has only these tensors."""
    header = {}
    offsets = pairwise(accumulate((tensor.stored_bytes for tensor in tensors), initial=0))
    for tensor, span in zip(tensors, offsets, strict=True):
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "rb") as original:
        path.unlink()
        with open(path, "wb") as copy:
            copy.write(len(text).to_bytes(8, "little") + text)
            for tensor in tensors:
                original.seek(tensor.offset)
                for done in range(0, tensor.stored_bytes, MIB):
                    copy.write(original.read(min(MIB, tensor.stored_bytes - done)))
