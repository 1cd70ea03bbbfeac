"""What a build of llama.cpp must know to load a GGUF file, and whether it does.

Our own builds are looked up in a table that scripts/list_gguf_tables.py writes. Any other is asked.
"""

import json
import re
import struct
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from launcher.backend import Model

from . import binary

TABLE = Path(__file__).parents[2] / "architectures" / "llamacpp-gguf.json"
SOURCE = "source"  # the pinned source, in that table; the other builds there are conda-forge's releases
REFUSALS = {
    "architecture": "(unknown|unsupported) model architecture",
    "tensor type": "invalid ggml type|not a multiple of block size",
    "tokenizer": "unknown tokenizer",
    "pre-tokenizer": "unknown pre-tokenizer",
}
TRIES = 3  # Some builds may exit before their log is written.
ROW = 256  # a multiple of every type's block
SMALLEST_LLAMA = {
    "general.architecture": "llama",
    "llama.context_length": 32,
    "llama.embedding_length": 32,
    "llama.block_count": 1,
    "llama.feed_forward_length": 32,
    "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.merges": ["a b"],
}
KEYS = {
    "architecture": "general.architecture",
    "tokenizer": "tokenizer.ggml.model",
    "pre-tokenizer": "tokenizer.ggml.pre",
}


class Feature(NamedTuple):
    kind: Literal["architecture", "tensor type", "tokenizer", "pre-tokenizer"]
    name: str  # of a tensor type, its number


def features_of(model: Model) -> Iterator[Feature]:
    """What a GGUF file uses. The conversion of any other model is by the pinned source, which knows it."""
    if model.weights.format != "gguf":
        return
    config = model.config
    yield Feature("architecture", model.architecture)
    yield from (Feature("tensor type", number) for number in config["tensor_types"])
    if config["tokenizer"]:
        yield Feature("tokenizer", str(config["tokenizer"]))
    if config["tokenizer"] == "gpt2" and config["pre_tokenizer"]:
        yield Feature("pre-tokenizer", str(config["pre_tokenizer"]))


@cache
def read_table() -> dict[str, Any]:
    return dict(json.loads(TABLE.read_text()))


@cache
def known_features(release: int | None = None) -> frozenset[Feature]:
    """Those of the pinned source, or of one of conda-forge's releases. The table lists what each adds."""
    known: set[Feature] = set()
    for build, added in read_table()["builds"].items():
        if release is None or (build != SOURCE and int(build) <= release):
            known |= {Feature(kind, name) for kind, names in added.items() for name in names}
    return frozenset(known)


def ask(executable: Path, feature: Feature) -> bool | None:
    """Whether a server knows the feature; None if it does not say.

    It is given a file without weights, and names the first thing that it cannot load.
    """
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        file.write(file_with(feature))
        file.flush()
        for _ in range(TRIES):
            output = binary.start_without_weights(*binary.program(executable), model=file.name)
            if re.search(REFUSALS[feature.kind], output):
                return False
            if "error loading model" in output:
                return True
    return None


def file_with(feature: Feature) -> bytes:
    """The smallest GGUF file that gets llama.cpp to look at the feature."""
    keys = dict(SMALLEST_LLAMA)
    tensor_type = 0
    if feature.kind == "tensor type":
        tensor_type = int(feature.name)
    else:
        keys[KEYS[feature.kind]] = feature.name
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys))
    header += b"".join(_text(key) + _typed(value) for key, value in keys.items())
    header += _text("row") + struct.pack("<IQIQ", 1, ROW, tensor_type, 0)
    return header + bytes(16 * ROW)


def _text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _typed(value: object) -> bytes:
    """A value with the number of its type in the format."""
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_text, value))
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    return struct.pack("<II", 4, value)
