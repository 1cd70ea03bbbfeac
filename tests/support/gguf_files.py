"""GGUF files of any size with whole headers, whose weights are a hole in a sparse file."""

import math
import struct

from launcher.models.formats.gguf_header import TENSOR_TYPES

TYPE_NUMBERS = {name: int(number) for number, (name, *_) in TENSOR_TYPES.items()}
TOKENS = 2000  # So many are not kept when a header is read.


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def typed(value):
    if isinstance(value, list):
        items = [typed(item) for item in value]
        return (
            struct.pack("<I", 9)
            + items[0][:4]
            + struct.pack("<Q", len(items))
            + b"".join(i[4:] for i in items)
        )
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<II", 4, value)


def write_file(path, metadata, tensors):
    """`tensors` has each one's shape, rows first, and its type's name or number."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(text(key) + typed(value) for key, value in metadata.items())
    end = 0
    for name, (shape, kind) in tensors.items():
        number = TYPE_NUMBERS.get(kind, kind)
        _, values, size = TENSOR_TYPES.get(str(number), ("", 4, 1))
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), number, end)
        end += -(-math.prod(shape) // values * size // 32) * 32
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.truncate(-(-file.write(header) // 32) * 32 + end)
    return path


def model_header(kind="llama", weights="Q4_K", layers=8, hidden=1024, tokens=TOKENS, blocks=None, **keys):
    """The keys and tensors of a model. A key whose name begins with general or tokenizer is taken as it is."""
    own = {
        "block_count": layers,
        "embedding_length": hidden,
        "feed_forward_length": 4 * hidden,
        "attention.head_count": hidden // 128,
        "attention.head_count_kv": 4,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "context_length": 8192,
        "tokenizer.ggml.tokens": [f"token {number}" for number in range(tokens)],
        **keys,
    }
    metadata = {"general.architecture": kind}
    for key in sorted(own, key=lambda key: key.startswith("tokenizer.")):
        if own[key] is not None:
            metadata[key if key.startswith(("general.", "tokenizer.")) else f"{kind}.{key}"] = own[key]
    tensors = {"token_embd.weight": ((tokens, hidden), weights)}
    for block in range(layers) if blocks is None else blocks:
        tensors[f"blk.{block}.ffn_up.weight"] = ((16 * hidden, hidden), weights)
    return metadata, tensors


def write_model_file(path, *arguments, tensors=(), **keys):
    metadata, usual = model_header(*arguments, **keys)
    return write_file(path, metadata, usual | dict(tensors))


def write_split(stem, parts, *arguments, **keys):
    metadata, tensors = model_header(*arguments, **keys)
    for part in range(parts):
        own = dict(list(tensors.items())[part::parts])
        split = {"split.no": part, "split.count": parts}
        path = stem.with_name(f"{stem.name}-{part + 1:05}-of-{parts:05}.gguf")
        write_file(path, split if part else metadata | split, own)


def write_projector(path, hidden=1024):
    keys = {"general.architecture": "clip", "general.type": "mmproj", "clip.vision.projection_dim": hidden}
    return write_file(path, keys, {"v.blk.0.attn_q.weight": ((4096, 1024), "F16")})


def write_drafter(path, method, hidden=1024, weights="Q8_0", **keys):
    """A drafter for a model of eight layers. `method` is `heads` for those of a Qwen3.5."""
    head = {"blk.8.nextn.eh_proj.weight": ((hidden, 2 * hidden), weights)}
    described = {
        "assistant": {"kind": "gemma4-assistant", "layers": 2, "hidden": 256, "nextn_predict_layers": 2,
                      "embedding_length_out": hidden},
        "heads": {"kind": "qwen35", "layers": 9, "hidden": hidden, "nextn_predict_layers": 1, "blocks": [8],
                  "tensors": head},
        "eagle3": {"kind": "eagle3", "layers": 1, "target_hidden_size": hidden, "target_layers": [2, 4, 5]},
        "dflash": {"kind": "dflash", "layers": 2, "hidden": hidden, "target_layers": [2, 4, 5]},
    }[method]  # fmt: skip
    return write_model_file(path, weights=weights, **(described | keys))
